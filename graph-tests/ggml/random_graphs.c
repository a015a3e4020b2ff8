// Random graphs that work in place and write through views, in memory that ggml's scheduler reuses.
// Some nodes run on the CPU, and some are looked at on the way.
//
//     random_graphs COUNT
#include "harness.h"

enum { SIDE = 8, POOL = 4, STEPS = 24 };

static tensor *lower_half(context *ctx, tensor *x) {
    return ggml_view_2d(ctx, x, SIDE, SIDE / 2, x->nb[1], SIDE / 2 * x->nb[1]);
}

// An op that changes `a` gives what takes its place, so no later node reads the old one.
static tensor *random_op(context *ctx, struct ggml_cgraph *graph, tensor *a, tensor *b, tensor *state, tensor *rows) {
    tensor *own = ggml_tanh(ctx, b), *half = lower_half(ctx, own);
    tensor *in_state = ggml_view_2d(ctx, state, SIDE, SIDE, state->nb[1], below(SIDE) * state->nb[1]);
    switch (below(14)) {
    case 0: return ggml_add(ctx, a, b);
    case 1: return ggml_mul_mat(ctx, own, ggml_rms_norm(ctx, a, 1e-2f));
    case 2: return ggml_cont(ctx, ggml_transpose(ctx, a));
    case 3: return ggml_soft_max(ctx, a);
    case 4: return ggml_mul_inplace(ctx, a, own);
    case 5: return ggml_scale_inplace(ctx, a, 0.5f);
    case 6: return ggml_set_2d(ctx, a, half, a->nb[1], a->nb[1]);
    case 7: return ggml_acc_inplace(ctx, a, half, a->nb[1], a->nb[2], a->nb[3], 0);
    case 8: return ggml_set_rows(ctx, a, half, rows);
    case 9: return ggml_cpy(ctx, ggml_transpose(ctx, own), ggml_dup_tensor(ctx, a));
    case 10: return ggml_cont(ctx, in_state);
    case 11:
        ggml_build_forward_expand(graph, ggml_cpy(ctx, own, in_state));
        return ggml_neg(ctx, a);
    case 12:
        ggml_build_forward_expand(graph, ggml_scale_inplace(ctx, in_state, -0.5f));
        return ggml_neg(ctx, a);
    default: {
        // A new tensor that is written in two parts.
        tensor *parts = ggml_dup_tensor(ctx, a);
        ggml_build_forward_expand(graph, ggml_cpy(ctx, half, lower_half(ctx, parts)));
        return ggml_set_2d_inplace(ctx, parts, half, parts->nb[1], 0);
    }
    }
}

static bool look(tensor *node, bool asks, void *unused) {
    if (asks) return strcmp(node->name, "looked at") == 0;
    observe(node);
    if (node->op == GGML_OP_MUL_MAT) observe(node->src[1]);
    return true;
}

static void random_graph(ggml_backend_t backend, int seed) {
    context *persistent = new_context(), *ctx = new_context();
    tensor *state = ggml_new_tensor_2d(persistent, GGML_TYPE_F32, SIDE, 2 * SIDE);
    tensor *rows = ggml_new_tensor_1d(persistent, GGML_TYPE_I32, SIDE / 2);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(persistent, backend);
    ggml_backend_tensor_set(rows, (int32_t[]){5, 0, 2, 7}, 0, ggml_nbytes(rows));
    randomize(state);

    ggml_backend_t backends[] = {backend, cpu};
    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, backend == cpu ? 1 : 2, 2048, false, false);
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    tensor *inputs[POOL], *pool[POOL], *outputs[STEPS + 1];
    int output_count = 0;
    for (int i = 0; i < POOL; i++) pool[i] = inputs[i] = input(ctx, GGML_TYPE_F32, SIDE, SIDE);
    for (int step = 0; step < STEPS; step++) {
        int at = below(POOL);
        tensor *x = random_op(ctx, graph, pool[at], pool[below(POOL)], state, rows);
        switch (below(12)) {
        case 0:
            ggml_set_output(outputs[output_count++] = ggml_sqr(ctx, x));
            ggml_build_forward_expand(graph, outputs[output_count - 1]);
            break;
        case 1:
            x = ggml_mul_mat(ctx, ggml_tanh(ctx, x), ggml_tanh(ctx, ggml_neg(ctx, x)));
            // fall through
        case 3:
            if (seed % 2) ggml_set_name(x, "looked at");
            break;
        case 2:
            x = ggml_neg(ctx, ggml_sin(ctx, x));
        }
        ggml_build_forward_expand(graph, pool[at] = x);
    }
    tensor *sum = ggml_add(ctx, ggml_add(ctx, pool[0], pool[1]), ggml_add(ctx, pool[2], pool[3]));
    ggml_set_output(outputs[output_count++] = sum);
    ggml_build_forward_expand(graph, sum);

    for (tensor *x = ggml_get_first_tensor(ctx); x; x = ggml_get_next_tensor(ctx, x)) {
        ggml_backend_sched_set_tensor_backend(scheduler, x, x->op == GGML_OP_SIN ? cpu : backend);
    }
    if (seed % 2) ggml_backend_sched_set_eval_callback(scheduler, look, NULL);
    CHECK(ggml_backend_sched_alloc_graph(scheduler, graph));
    for (int run = 0; run < 2; run++) {
        for (int i = 0; i < POOL; i++) {
            if (inputs[i]->buffer) randomize(inputs[i]);
        }
        CHECK(ggml_backend_sched_graph_compute(scheduler, graph) == GGML_STATUS_SUCCESS);
        for (int i = 0; i < output_count; i++) observe(outputs[i]);
        observe(state);
    }
    ggml_backend_sched_free(scheduler);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx), ggml_free(persistent);
}

int main(int argc, char **argv) {
    CHECK(argc == 2);
    start();
    for (int seed = 0; seed < atoi(argv[1]); seed++) compare("random graph", random_graph, seed, 1e-4f);
    CHECK(programs_compiled >= atoi(argv[1]));
}
