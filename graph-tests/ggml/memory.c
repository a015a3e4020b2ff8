// What ggml's own tests leave out: the layouts of buffers, caches from step to step, and failures.
#include "harness.h"

static ggml_gallocr_t allocator_for(ggml_backend_t backend) {
    return ggml_gallocr_new(ggml_backend_get_default_buffer_type(backend));
}

static void multiply(ggml_backend_t backend, ggml_gallocr_t allocator, tensor *matrix, int first, int len) {
    context *ctx = new_context();
    size_t start = ggml_row_size(matrix->type, first);
    tensor *part = ggml_view_2d(ctx, matrix, len, matrix->ne[1], matrix->nb[1], start);
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, ggml_mul_mat(ctx, part, input(ctx, GGML_TYPE_F32, len, 2)));
    evaluate(backend, allocator, ctx, graph, NULL);
    ggml_free(ctx);
}

static void expect_bytes(const tensor *x, const char *expected) {
    size_t size = ggml_nbytes(x);
    char *found = malloc(size);
    ggml_backend_tensor_get(x, found, 0, size);
    CHECK(memcmp(found, expected, size) == 0);
    ggml_backend_tensor_get(x, found, 333, 1001);
    CHECK(memcmp(found, expected + 333, 1001) == 0);
    free(found);
}

// Bytes pass from a host buffer to the device and back, and the source may change at once.
static void host_buffers(ggml_backend_t backend) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_host_buffer_type(ggml_backend_get_device(backend));
    context *ctx = new_context();
    tensor *x = ggml_new_tensor_1d(ctx, GGML_TYPE_F32, 100000);
    tensor *matrix = ggml_new_tensor_2d(ctx, GGML_TYPE_Q4_0, 768, 1000);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, backend);
    for (tensor *each = x; each; each = each == x ? matrix : NULL) {
        size_t size = ggml_nbytes(each);
        ggml_backend_buffer_t host = ggml_backend_buft_alloc_buffer(type, size + 3);
        CHECK(ggml_backend_buffer_get_type(host) == type && ggml_backend_buffer_is_host(host));
        char *pinned = (char *)ggml_backend_buffer_get_base(host) + 3, *bytes = random_bytes(each);
        memcpy(pinned, bytes, size);
        ggml_backend_tensor_set(each, pinned, 0, size);
        memset(pinned, 0, size);
        ggml_backend_tensor_get(each, pinned, 36, size - 36);
        CHECK(memcmp(pinned, bytes + 36, size - 36) == 0 && pinned[size - 36] == 0);
        ggml_backend_buffer_free(host);
        expect_bytes(each, bytes);
        free(bytes);
    }
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

// A matrix, whose rows need padding, is written whole and in parts, multiplied, cut and copied.
static void matrices(ggml_backend_t backend, int type) {
    context *ctx = new_context();
    tensor *matrix = ggml_new_tensor_2d(ctx, type, 768, 40), *copy = ggml_dup_tensor(ctx, matrix);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, backend);
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_gallocr_t allocator = allocator_for(backend);
    char *first = random_bytes(matrix), *second = random_bytes(matrix);
    size_t size = ggml_nbytes(matrix), row = matrix->nb[1];

    for (size_t at = 0; at < size; at += 1000) {
        ggml_backend_tensor_set(copy, second + at, at, size - at < 1000 ? size - at : 1000);
    }
    ggml_backend_tensor_set(matrix, first, 0, size);
    multiply(backend, allocator, matrix, 0, 768);
    multiply(backend, allocator, copy, 0, 768);
    expect_bytes(matrix, first);
    expect_bytes(copy, second);

    size_t block = ggml_type_size(type);
    ggml_backend_tensor_set(matrix, second, 3 * row + block, 2 * row);
    memcpy(first + 3 * row + block, second, 2 * row);
    multiply(backend, allocator, matrix, 0, 768);
    ggml_backend_tensor_memset(matrix, 0, 9 * row, row);
    memset(first + 9 * row, 0, row);
    multiply(backend, allocator, matrix, 0, 768);
    expect_bytes(matrix, first);

    programs_compiled = 0;
    for (int i = 0; i < 4; i++) {
        ggml_backend_tensor_set(copy, i % 2 ? first : second, 0, size);
        multiply(backend, allocator, copy, 0, 768);
    }
    CHECK(programs_compiled <= 1);

    ggml_backend_tensor_copy(matrix, copy);
    multiply(backend, allocator, copy, 256, 512);
    multiply(backend, allocator, copy, 0, 768);
    expect_bytes(copy, first);
    ggml_backend_buffer_clear(buffer, 0);
    expect_bytes(matrix, memset(first, 0, size));
    ggml_gallocr_free(allocator);
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
    free(first), free(second);
}

enum { HEADS = 2, DEPTH = 64, WIDTH = HEADS * DEPTH, CELLS = 40, TOKENS = 2 };
static int cached;

// The first token does not see the second, and neither sees every third of the earlier ones.
static void set_mask_and_rows(context *ctx) {
    float mask[TOKENS * CELLS];
    int keys = cached + TOKENS;
    for (int i = 0; i < TOKENS * keys; i++) {
        int key = i % keys;
        mask[i] = key > cached + i / keys || (key < cached && key % 3 == 0) ? -INFINITY : 0;
    }
    ggml_backend_tensor_set(ggml_get_tensor(ctx, "mask"), mask, 0, 4 * TOKENS * keys);
    int64_t rows[TOKENS] = {cached, cached + 1};
    ggml_backend_tensor_set(ggml_get_tensor(ctx, "rows"), rows, 0, sizeof rows);
}

// Each step reads more of a cache. It writes keys by index, as llama.cpp does, and values at an
// offset, as whisper.cpp does.
static void decoding(ggml_backend_t backend, int type) {
    context *state = new_context();
    tensor *keys = ggml_new_tensor_2d(state, type, WIDTH, CELLS), *values = ggml_dup_tensor(state, keys);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(state, backend);
    // Cells that are not written yet hold NaN.
    ggml_backend_buffer_clear(buffer, 0xff);
    ggml_gallocr_t allocator = allocator_for(backend);
    for (int step = -1; step < CELLS / TOKENS; step++) {
        // The first graph is the largest, and is only measured.
        cached = step < 0 ? CELLS - TOKENS : step * TOKENS;
        context *ctx = new_context();
        struct ggml_cgraph *graph = ggml_new_graph(ctx);
        tensor *x = input(ctx, GGML_TYPE_F32, WIDTH, TOKENS), *heads[2];
        tensor *rows = ggml_set_name(input(ctx, GGML_TYPE_I64, TOKENS, 1), "rows");
        tensor *mask = ggml_set_name(input(ctx, GGML_TYPE_F32, cached + TOKENS, TOKENS), "mask");
        tensor *place = ggml_view_1d(ctx, values, TOKENS * WIDTH, cached * values->nb[1]);
        ggml_build_forward_expand(graph, ggml_set_rows(ctx, keys, x, rows));
        ggml_build_forward_expand(graph, ggml_cpy(ctx, ggml_neg(ctx, x), place));
        for (int i = 0; i < 2; i++) {
            heads[i] = ggml_view_3d(ctx, i ? values : keys, DEPTH, cached + TOKENS, HEADS, keys->nb[1],
                                    ggml_row_size(type, DEPTH), 0);
        }
        tensor *queries = ggml_permute(ctx, ggml_reshape_3d(ctx, x, DEPTH, HEADS, TOKENS), 0, 2, 1, 3);
        tensor *halves = ggml_cast(ctx, mask, GGML_TYPE_F16);
        tensor *attended = ggml_flash_attn_ext(ctx, queries, heads[0], heads[1], halves, 0.05f, 0, 0);
        ggml_build_forward_expand(graph, ggml_neg(ctx, attended));
        if (step < 0) {
            CHECK(ggml_gallocr_reserve(allocator, graph));
        } else {
            evaluate(backend, allocator, ctx, graph, set_mask_and_rows);
        }
        ggml_free(ctx);
    }
    observe(keys), observe(values);
    ggml_gallocr_free(allocator);
    ggml_backend_buffer_free(buffer);
    ggml_free(state);
}

// A tensor that lies in another's place without being its view, a node that comes twice, and a view
// that is made after its buffer.
static void odd_graphs(ggml_backend_t backend, int unused) {
    context *ctx = new_context();
    tensor *x = input(ctx, GGML_TYPE_F32, 8, 8), *square = ggml_sqr(ctx, x), *alias = ggml_dup_tensor(ctx, x);
    tensor *sum = ggml_add_inplace(ctx, ggml_neg(ctx, x), alias);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(ctx, backend);
    alias->data = square->data;
    randomize(x), randomize(alias);
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, square);
    ggml_build_forward_expand(graph, sum);
    ggml_graph_add_node(graph, sum);
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    observe(ggml_view_1d(ctx, sum, 40, 12));
    ggml_backend_buffer_free(buffer);
    ggml_free(ctx);
}

static void unknown_op(tensor *result, const tensor *x, int thread, int threads, void *unused) {}

static void failures_are_statuses(void) {
    CHECK(!ggml_backend_alloc_buffer(ours, (size_t)1 << 50) && strstr(last_error, "a buffer holds at most"));

    context *ctx = new_context(), *elsewhere = new_context();
    tensor *x = input(ctx, GGML_TYPE_F32, 4, 4), *stranger = input(elsewhere, GGML_TYPE_F32, 4, 4);
    tensor *results[] = {ggml_map_custom1(ctx, x, unknown_op, 1, NULL), ggml_add(ctx, x, stranger), ggml_sqr(ctx, x)};
    const char *causes[] = {"there is no such op", "is not on VKGraph0", NULL};
    CHECK(ggml_backend_alloc_ctx_tensors(ctx, ours) && ggml_backend_alloc_ctx_tensors(elsewhere, cpu));
    CHECK(!ggml_backend_supports_op(ours, results[0]));
    for (int i = 0; i < 3; i++) {
        struct ggml_cgraph *graph = ggml_new_graph(ctx);
        ggml_build_forward_expand(graph, results[i]);
        CHECK(ggml_backend_graph_compute(ours, graph) == (causes[i] ? GGML_STATUS_FAILED : GGML_STATUS_SUCCESS));
        CHECK(!causes[i] || strstr(last_error, causes[i]));
    }

    // A write outside its buffer has no status, so all that follows it fails.
    float values[16] = {0};
    tensor outside = *x;
    outside.data = (char *)x->data + (1 << 20);
    ggml_backend_tensor_set(&outside, values, 0, sizeof values);
    ggml_backend_tensor_get(x, values, 0, sizeof values);
    struct ggml_cgraph *graph = ggml_new_graph(ctx);
    ggml_build_forward_expand(graph, results[2]);
    CHECK(isnan(values[0]) && ggml_backend_graph_compute(ours, graph) == GGML_STATUS_FAILED);
}

int main(void) {
    start();
    // Both sides round the activations to 8 bits, each in its own way.
    compare("matrices", matrices, GGML_TYPE_Q6_K, 2e-2f);
    compare("matrices", matrices, GGML_TYPE_Q5_1, 2e-2f);
    programs_compiled = 0;
    // ggml's CPU sums the values in f16.
    compare("decoding", decoding, GGML_TYPE_F16, 5e-3f);
    CHECK(programs_compiled == 1);
    compare("decoding", decoding, GGML_TYPE_Q8_0, 1e-2f);
    compare("odd graphs", odd_graphs, 0, 1e-6f);
    host_buffers(ours);
    failures_are_statuses();
}
