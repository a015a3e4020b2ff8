// Times a matrix-vector product in ggml's Vulkan back end, for each type that it supports.
// `backend-ops perf -o mul_mat --case chained` is the same measurement of vkgraph.
//
//     cc -O2 benches/ggml_matvec.c -I$GGML/include -L$GGML/lib -lggml-vulkan -lggml-base -o ggml_matvec
//     ./ggml_matvec [ROWS LENGTH]
//
// A graph is a chain of products as decoding meets them: each waits for the one before, has
// activations of its own, and finds no weights in a cache. The time is the best wall time of the
// graph, divided by the number of products.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <ggml-vulkan.h>
#include <ggml.h>

enum {
    LINKS = 128,
    DISTINCT_BYTES = 256 << 20,
    // A matrix repeats this many blocks.
    SAMPLE_BLOCKS = 251,
    MAX_BLOCK_LEN = 256,
    LEAST_RUNS = 3,
    MOST_RUNS = 96,
    PATIENCE_US = 500000,
};

static void require(bool holds, const char *complaint) {
    if (!holds) {
        fprintf(stderr, "error: %s\n", complaint);
        exit(1);
    }
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    require(memory, "out of memory");
    return memory;
}

// A bell curve between -3 and 3.
static float *random_values(int64_t count) {
    float *values = allocate(count * sizeof(float));
    for (int64_t i = 0; i < count; i++) {
        values[i] = 2.0 * ((double)rand() + rand() + rand()) / RAND_MAX - 3.0;
    }
    return values;
}

// Random bits whose values have a size of about 1, as in backend-ops.
static void random_block(enum ggml_type type, unsigned char *block) {
    int64_t len = ggml_blck_size(type);
    float values[MAX_BLOCK_LEN], power;
    do {
        for (size_t i = 0; i < ggml_type_size(type); i++) {
            block[i] = rand();
        }
        if (type == GGML_TYPE_F32) {
            memcpy(values, block, sizeof(float));
        } else {
            ggml_get_type_traits(type)->to_float(block, values, len);
        }
        power = 0;
        for (int64_t i = 0; i < len; i++) {
            power += values[i] * values[i] / len;
        }
    } while (!(power > 0.6 && power < 1.5));
}

static unsigned char *random_matrix(enum ggml_type type, size_t bytes) {
    size_t block_bytes = ggml_type_size(type), sample_bytes = SAMPLE_BLOCKS * block_bytes;
    unsigned char *matrix = allocate(bytes + sample_bytes);
    for (size_t at = 0; at < sample_bytes; at += block_bytes) {
        random_block(type, matrix + at);
    }
    for (size_t at = sample_bytes; at < bytes; at += sample_bytes) {
        memcpy(matrix + at, matrix, sample_bytes);
    }
    return matrix;
}

static double best_microseconds(ggml_backend_t backend, struct ggml_cgraph *graph) {
    // The first run builds the pipelines.
    require(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS, "a run failed");
    int64_t best = INT64_MAX, began = ggml_time_us();
    for (int run = 0; run < LEAST_RUNS || (run < MOST_RUNS && ggml_time_us() - began < PATIENCE_US); run++) {
        int64_t start = ggml_time_us();
        require(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS, "a run failed");
        int64_t elapsed = ggml_time_us() - start;
        best = elapsed < best ? elapsed : best;
    }
    return best;
}

// The time of one product, or 0 if the back end lacks the type.
static double time_product(ggml_backend_t backend, enum ggml_type type, int64_t rows, int64_t len) {
    struct ggml_context *context = ggml_init((struct ggml_init_params){
        .mem_size = 4 * LINKS * ggml_tensor_overhead() + ggml_graph_overhead(),
        .no_alloc = true,
    });
    size_t matrix_bytes = rows * ggml_row_size(type, len);
    size_t count = (DISTINCT_BYTES + matrix_bytes - 1) / matrix_bytes;
    struct ggml_tensor *matrices[LINKS], *inputs[LINKS], *products[LINKS];
    struct ggml_cgraph *graph = ggml_new_graph(context);
    for (size_t i = 0; i < LINKS; i++) {
        matrices[i] = i < count ? ggml_new_tensor_2d(context, type, len, rows) : matrices[i % count];
        inputs[i] = ggml_new_tensor_1d(context, GGML_TYPE_F32, len);
        products[i] = ggml_mul_mat(context, matrices[i], inputs[i]);
        ggml_build_forward_expand(graph, products[i]);
    }
    if (!ggml_backend_supports_op(backend, products[0])) {
        ggml_free(context);
        return 0;
    }

    // ggml puts a barrier between nodes that write the same memory, so all products share theirs.
    ggml_backend_buffer_t result = ggml_backend_alloc_buffer(backend, ggml_nbytes(products[0]));
    require(result, "out of device memory");
    for (size_t i = 0; i < LINKS; i++) {
        ggml_backend_tensor_alloc(result, products[i], ggml_backend_buffer_get_base(result));
    }
    ggml_backend_buffer_t operands = ggml_backend_alloc_ctx_tensors(context, backend);
    require(operands, "out of device memory");
    unsigned char *matrix = random_matrix(type, matrix_bytes);
    float *x = random_values(len);
    for (size_t i = 0; i < LINKS; i++) {
        if (i < count) {
            ggml_backend_tensor_set(matrices[i], matrix, 0, matrix_bytes);
        }
        ggml_backend_tensor_set(inputs[i], x, 0, len * sizeof(float));
    }
    free(matrix);
    free(x);

    double microseconds = best_microseconds(backend, graph) / LINKS;
    ggml_backend_buffer_free(operands);
    ggml_backend_buffer_free(result);
    ggml_free(context);
    return microseconds;
}

static bool is_weight_type(enum ggml_type type) {
    if (type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16) {
        return true;
    }
    // Withdrawn types have no blocks, and two others only ever hold activations.
    return ggml_blck_size(type) > 1 && type != GGML_TYPE_Q8_1 && type != GGML_TYPE_Q8_K;
}

int main(int argc, char **argv) {
    int64_t rows = argc == 3 ? atoll(argv[1]) : 4096, len = argc == 3 ? atoll(argv[2]) : 14336;
    if ((argc != 1 && argc != 3) || rows <= 0 || len <= 0 || len % 256 != 0) {
        fprintf(stderr, "usage: %s [ROWS LENGTH], with LENGTH a multiple of 256\n", argv[0]);
        return 2;
    }
    ggml_time_init();
    require(ggml_backend_vk_get_device_count() > 0, "ggml finds no Vulkan device");
    ggml_backend_t backend = ggml_backend_vk_init(0);

    printf("%-8s %11s %8s\n", "type", "us", "GB/s");
    for (enum ggml_type type = 0; type < GGML_TYPE_COUNT; type++) {
        if (!is_weight_type(type)) {
            continue;
        }
        double microseconds = time_product(backend, type, rows, len);
        if (microseconds > 0) {
            double rate = rows * ggml_row_size(type, len) / microseconds / 1e3;
            printf("%-8s %11.1f %8.1f\n", ggml_type_name(type), microseconds, rate);
        } else {
            printf("%-8s %11s\n", ggml_type_name(type), "unsupported");
        }
        fflush(stdout);
    }
    ggml_backend_free(backend);
    return 0;
}
