// Multiplies stacks of float32 matrices whose products have few rows and columns.
// Requires operands.h.

// Like BLAS, and unlike the generated kernels, this code may fuse a multiplication and an addition.
#ifdef __clang__
#pragma STDC FP_CONTRACT ON
#else
#pragma GCC optimize("fp-contract=fast")
#endif

// A tile of the result stays in registers while DEPTH terms are summed.
enum { WIDTH = 8, DEPTH = 256, MAX_TASKS = 64 };
typedef float Vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
// Strides are in bytes, as in NumPy.
typedef struct { const char *data; int64_t stack_stride, row_stride, column_stride; } Operand;
typedef struct {
    void (*run_batches)(const TaskBatch *, int64_t);
    int64_t thread_count, stack_size, row_count, column_count, depth;
    Operand left, right;
    float *result;
} Product;

static inline int64_t get_minimum(int64_t a, int64_t b) { return a < b ? a : b; }

// Copies up to WIDTH columns into contiguous rows. Missing columns repeat the last one.
static void pack_columns(float *panel, Operand x, int64_t depth, int64_t width) {
    int64_t offsets[WIDTH];
    for (int j = 0; j < WIDTH; j++) offsets[j] = get_minimum(j, width - 1) * x.column_stride;
    if (x.row_stride == sizeof(float)) {
        // With a constant stride, the compiler transposes in registers.
        for (int64_t k = 0; k < depth; k++)
            for (int j = 0; j < WIDTH; j++)
                panel[k * WIDTH + j] = ((const float *)(x.data + offsets[j]))[k];
        return;
    }
    for (int64_t k = 0; k < depth; k++)
        for (int j = 0; j < WIDTH; j++)
            panel[k * WIDTH + j] = *(const float *)(x.data + k * x.row_stride + offsets[j]);
}

static inline void multiply_tile(
    Operand left, Operand right, float *result, int64_t result_stride, int64_t height,
    int64_t width, int64_t depth, int accumulates
) {
    Vector sums[WIDTH] = {0};
    const char *rows[WIDTH];
    for (int i = 0; i < WIDTH; i++) rows[i] = left.data + get_minimum(i, height - 1) * left.row_stride;
    for (int64_t k = 0; k < depth; k++) {
        const Vector row = *(const Vector *)(right.data + k * right.row_stride);
        for (int i = 0; i < WIDTH; i++)
            sums[i] += *(const float *)(rows[i] + k * left.column_stride) * row;
    }
    for (int i = 0; i < WIDTH; i++) {
        if (i >= height) continue;
        float *target = result + i * result_stride;
        const Vector sum = sums[i];
        if (width < WIDTH)
            for (int j = 0; j < width; j++) target[j] = accumulates ? target[j] + sum[j] : sum[j];
        else if (accumulates)
            *(Vector *)target += sum;
        else
            *(Vector *)target = sum;
    }
}

static void multiply_matrices(const Product *product, int64_t index) {
    const Product p = *product;
    float *result = p.result + index * p.row_count * p.column_count;
    _Alignas(64) float panel[DEPTH * WIDTH];
    for (int64_t k = 0; k < p.depth; k += DEPTH) {
        for (int64_t j = 0; j < p.column_count; j += WIDTH) {
            const int64_t depth = get_minimum(DEPTH, p.depth - k);
            const int64_t width = get_minimum(WIDTH, p.column_count - j);
            Operand left = p.left, right = p.right;
            left.data += index * left.stack_stride + k * left.column_stride;
            right.data += index * right.stack_stride + k * right.row_stride + j * right.column_stride;
            if (width < WIDTH || right.column_stride != sizeof(float)) {
                pack_columns(panel, right, depth, width);
                right.data = (const char *)panel, right.row_stride = sizeof(Vector);
            }
            for (int64_t i = 0; i < p.row_count; i += WIDTH, left.data += WIDTH * left.row_stride) {
                float *tile = result + i * p.column_count + j;
                multiply_tile(left, right, tile, p.column_count, p.row_count - i, width, depth, k > 0);
            }
        }
    }
}

static void run_task(const void *argument, int64_t index) {
    const Product *product = argument;
    const int64_t size = product->stack_size, count = get_minimum(size, MAX_TASKS);
    for (int64_t i = size * index / count; i < size * (index + 1) / count; i++)
        multiply_matrices(product, i);
}

void od_multiply_narrow(const Product *product) {
    Task tasks[MAX_TASKS];
    const int64_t count = get_minimum(product->stack_size, MAX_TASKS);
    for (int64_t i = 0; i < count; i++) tasks[i] = (Task){run_task, product, i};
    product->run_batches(&(TaskBatch){tasks, count, get_minimum(product->thread_count, count)}, 1);
}
