// Runs a scenario on VKGraph0 and on ggml's CPU back end, and compares all that it has read.
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct ggml_tensor tensor;
typedef struct ggml_context context;

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)

static ggml_backend_t ours, cpu;
static unsigned random_state;
static float *observed;
static size_t observed_count;
// From the back end's log.
static int programs_compiled;
static char last_error[512];

static void watch_log(enum ggml_log_level level, const char *line, void *unused) {
    programs_compiled += strstr(line, "vkgraph: compiled") != NULL;
    if (level == GGML_LOG_LEVEL_ERROR) snprintf(last_error, sizeof last_error, "%s", line);
}

static void start(void) {
    ggml_log_set(watch_log, NULL);
    ggml_backend_load_all();
    CHECK(ours = ggml_backend_init_by_name("VKGraph0", NULL));
    CHECK(cpu = ggml_backend_init_by_name("CPU", NULL));
}

static unsigned below(unsigned end) {
    random_state = random_state * 1664525 + 1013904223;
    return (random_state >> 8) % end;
}

static context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = 4 << 20, .no_alloc = true});
}

static tensor *input(context *ctx, enum ggml_type type, int len, int rows) {
    tensor *x = ggml_new_tensor_2d(ctx, type, len, rows);
    ggml_set_input(x);
    return x;
}

// The bytes of a tensor of random numbers. The caller frees them.
static char *random_bytes(const tensor *x) {
    float *values = malloc(4 * ggml_nelements(x));
    char *bytes = malloc(ggml_nbytes(x));
    for (int i = 0; i < ggml_nelements(x); i++) values[i] = below(2001) / 1000.0f - 1;
    ggml_quantize_chunk(x->type, values, bytes, 0, ggml_nrows(x), x->ne[0], NULL);
    free(values);
    return bytes;
}

static void randomize(tensor *x) {
    char *bytes = random_bytes(x);
    ggml_backend_tensor_set(x, bytes, 0, ggml_nbytes(x));
    free(bytes);
}

static void observe(const tensor *x) {
    char *bytes = malloc(ggml_nbytes(x));
    ggml_backend_tensor_get(x, bytes, 0, ggml_nbytes(x));
    observed = realloc(observed, 4 * (observed_count + ggml_nelements(x)));
    if (x->type == GGML_TYPE_F32) {
        memcpy(observed + observed_count, bytes, ggml_nbytes(x));
    } else {
        ggml_get_type_traits(x->type)->to_float(bytes, observed + observed_count, ggml_nelements(x));
    }
    observed_count += ggml_nelements(x);
    free(bytes);
}

// Computes one result of random inputs in memory that ggml's allocator reuses, and observes it.
// `set_others` may replace inputs.
static void evaluate(ggml_backend_t backend, ggml_gallocr_t allocator, context *ctx,
                     struct ggml_cgraph *graph, void (*set_others)(context *)) {
    tensor *result = ggml_graph_node(graph, -1);
    ggml_set_output(result);
    CHECK(ggml_gallocr_alloc_graph(allocator, graph));
    for (tensor *x = ggml_get_first_tensor(ctx); x; x = ggml_get_next_tensor(ctx, x)) {
        if (x->flags & GGML_TENSOR_FLAG_INPUT && x->type == GGML_TYPE_F32) randomize(x);
    }
    if (set_others) set_others(ctx);
    CHECK(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS);
    observe(result);
}

// No observed number may differ by more than `tolerance` times the largest.
static void compare(const char *name, void (*scenario)(ggml_backend_t, int), int variant, float tolerance) {
    observed_count = 0;
    random_state = variant;
    scenario(cpu, variant);
    size_t count = observed_count;
    random_state = variant;
    scenario(ours, variant);
    CHECK(count > 0 && observed_count == 2 * count);
    float largest = 0;
    for (size_t i = 0; i < count; i++) largest = fmaxf(largest, fabsf(observed[i]));
    for (size_t i = 0; i < count; i++) {
        if (fabsf(observed[i] - observed[count + i]) <= tolerance * largest) continue;
        fprintf(stderr, "%s %d: number %zu is %g, not %g\n", name, variant, i, observed[count + i], observed[i]);
        exit(1);
    }
}
