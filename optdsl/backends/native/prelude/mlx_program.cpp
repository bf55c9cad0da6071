// Binds MLX arrays to the tables of generated kernels, and runs them. Requires operands.h. It is
// independent of the rule: native/primitive.py builds the structures that it reads.
#include <algorithm>
#include <cstring>
#include <mutex>
#include <optional>
#include <thread>

#include "mlx/backend/cpu/encoder.h"
#include "mlx/primitives.h"

namespace mx = mlx::core;

namespace {

// Functions of Python's C API. They are passed in, so that the build needs no Python headers.
struct PythonApi {
    void *(*get_item)(void *, ptrdiff_t);
    void *(*call_object)(void *);
    void (*add_reference)(void *);
    void (*drop_reference)(void *);
    int (*acquire_gil)();
    void (*restore_gil)(int);
    void *(*get_attached_thread)();
    void *(*save_thread)();
    void (*restore_thread)(void *);
    void *(*take_exception)();
    int (*append_item)(void *, void *);
    void *(*get_repr)(void *);
    const char *(*encode_utf8)(void *);
} python;

struct Operand { int64_t use, bytes; };
// `*target` receives the address of an operand's byte `offset`.
struct PointerBinding { int64_t operand, offset; char **target; };
// `target` receives `count` doubles from index `first` of the operand, or its single float32.
struct ScalarBinding { int64_t operand, first, count; double *target; };

template <class T> struct Table {
    const T *rows;
    int64_t count;
    const T *begin() const { return rows; }
    const T *end() const { return rows + count; }
};

struct PrimitiveSpec {
    Table<Operand> operands;  // the inputs, then the OUTPUT outputs
    Table<PointerBinding> pointers;
    Table<ScalarBinding> scalars;
    Table<TaskBatch> batches;
    void (*run_batches)(const TaskBatch *, int64_t);
    int64_t thread_count;
    int64_t runs_on_caller;  // the callback uses MLX's streams, which belong to the calling thread
    void *callback;          // a Python function that runs instead of `batches`, or null
    void *errors;            // a Python list that receives the callback's exception
    void *owner;             // a Python object that keeps all of the above alive
};

// The last user of a program may be a thread without the GIL, so its owner is released later.
std::mutex released_mutex;
std::vector<void *> released_owners;

struct PrimitiveProgram : PrimitiveSpec {
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> dtypes;
    std::vector<int64_t> outputs;  // operand indices
    int64_t input_count = 0;
    std::mutex table_mutex;

    ~PrimitiveProgram() {
        std::lock_guard lock(released_mutex);
        released_owners.push_back(owner);
    }
};

struct GilRelease {
    void *state = python.get_attached_thread() ? python.save_thread() : nullptr;
    ~GilRelease() { if (state) python.restore_thread(state); }
};

// Copies an array of any strides into a row-major buffer.
struct ArrayCopy {
    static constexpr int64_t CHUNK_BYTES = 1 << 18, TILE_SIZE = 32;
    const char *source;
    char *target;
    int64_t bytes, item_size;
    bool is_contiguous;
    mx::Shape shape;
    mx::Strides strides;
    std::shared_ptr<mx::allocator::Data> source_data;

    int64_t count_rows() const { return bytes / item_size / shape.back(); }

    int64_t count_tasks() const {
        return is_contiguous ? (bytes - 1) / CHUNK_BYTES + 1 : (count_rows() - 1) / TILE_SIZE + 1;
    }

    // Square tiles keep a transposed source in the cache.
    template <int ITEM_SIZE> void copy_rows(int64_t first_row) const {
        const int64_t rows = std::min(TILE_SIZE, count_rows() - first_row), columns = shape.back();
        int64_t offsets[TILE_SIZE] = {};
        for (int64_t row = 0; row < rows; row++) {
            int64_t remaining = first_row + row;
            for (int axis = int(shape.size()) - 2; axis >= 0; remaining /= shape[axis--])
                offsets[row] += remaining % shape[axis] * strides[axis];
        }
        for (int64_t first = 0, stride = strides.back(); first < columns; first += TILE_SIZE)
            for (int64_t row = 0; row < rows; row++)
                for (int64_t column = first; column < std::min(first + TILE_SIZE, columns); column++)
                    std::memcpy(target + ((first_row + row) * columns + column) * ITEM_SIZE,
                                source + (offsets[row] + column * stride) * ITEM_SIZE, ITEM_SIZE);
    }

    static void run_task(const void *argument, int64_t index) {
        const ArrayCopy &copy = *(const ArrayCopy *)argument;
        const int64_t start = index * CHUNK_BYTES;
        if (copy.is_contiguous)
            std::memcpy(copy.target + start, copy.source + start, std::min(CHUNK_BYTES, copy.bytes - start));
        else if (copy.item_size == 1) copy.copy_rows<1>(index * TILE_SIZE);
        else if (copy.item_size == 2) copy.copy_rows<2>(index * TILE_SIZE);
        else if (copy.item_size == 4) copy.copy_rows<4>(index * TILE_SIZE);
        else copy.copy_rows<8>(index * TILE_SIZE);
    }
};

char *get_address(const mx::array &array) { return const_cast<char *>(array.data<char>()); }

bool is_dense(const mx::array &array) {
    return array.flags().row_contiguous && (intptr_t)get_address(array) % array.itemsize() == 0;
}

// The condition that MLX uses, which also keeps a small view from pinning a large buffer.
bool can_donate(const mx::array &array) {
    return array.is_donatable() && array.buffer_size() <= array.nbytes() + 16384;
}

mx::array allocate_array(const mx::Shape &shape, mx::Dtype dtype, int64_t bytes) {
    mx::array array(mx::allocator::malloc(bytes), shape, dtype);
    request_huge_pages((intptr_t)get_address(array), bytes);
    return array;
}

// One run of a program. The kernels write in place, so an input that is not donated is copied.
struct Job {
    std::shared_ptr<PrimitiveProgram> program;
    std::vector<mx::array> results;

    template <class GetInput, class IsDonated>
    Job(std::shared_ptr<PrimitiveProgram> bound_program, GetInput get_input, IsDonated is_donated)
        : program(std::move(bound_program)) {
        addresses.reserve(program->operands.count), results.reserve(program->outputs.size());
        for (int64_t index = 0; index < program->operands.count; index++) {
            const Operand &operand = program->operands.rows[index];
            if (operand.use == OUTPUT) {
                add_buffer(results, allocate_array(program->shapes[index], program->dtypes[index], operand.bytes));
                continue;
            }
            const mx::array &input = get_input(index);
            if (operand.use == SCALARS) is_float32.push_back(input.dtype() == mx::float32);
            if (!is_dense(input) || (operand.use == UPDATED && !is_donated(index))) {
                add_buffer(operand.use == UPDATED ? results : temporaries,
                           allocate_array(input.shape(), input.dtype(), input.nbytes()));
                copies.push_back({get_address(input), addresses.back(), (int64_t)input.nbytes(),
                                  (int64_t)input.itemsize(), input.flags().row_contiguous,
                                  input.shape(), input.strides(), input.data_shared_ptr()});
            } else if (operand.use == UPDATED) {
                add_buffer(results, input);
            } else {
                addresses.push_back(get_address(input));
            }
        }
    }

    void run_kernels() {
        // Another thread may hold the mutex while its callback waits for the GIL.
        std::optional<GilRelease> release;
        if (program->callback) release.emplace();
        run_copies();
        std::lock_guard lock(program->table_mutex);
        for (const PointerBinding &binding : program->pointers)
            *binding.target = addresses[binding.operand] + binding.offset;
        // The SCALARS operands are the last inputs.
        const int64_t first_scalar = program->input_count - is_float32.size();
        for (const ScalarBinding &binding : program->scalars) {
            const char *source = addresses[binding.operand];
            if (is_float32[binding.operand - first_scalar]) *binding.target = *(const float *)source;
            else std::memcpy(binding.target, source + 8 * binding.first, 8 * binding.count);
        }
        if (program->callback) run_callback();
        else program->run_batches(program->batches.rows, program->batches.count);
    }

  private:
    std::vector<char *> addresses;
    std::vector<bool> is_float32;
    std::vector<ArrayCopy> copies;
    std::vector<mx::array> temporaries;

    void add_buffer(std::vector<mx::array> &list, mx::array array) {
        addresses.push_back(get_address(array));
        list.push_back(std::move(array));
    }

    void run_copies() {
        std::vector<Task> tasks;
        int64_t bytes = 0;
        for (const ArrayCopy &copy : copies) {
            for (int64_t index = 0; index < copy.count_tasks(); index++)
                tasks.push_back({ArrayCopy::run_task, &copy, index});
            bytes += copy.bytes;
        }
        const int64_t thread_count = std::min(program->thread_count, 1 + bytes / ArrayCopy::CHUNK_BYTES);
        const TaskBatch batch = {tasks.data(), (int64_t)tasks.size(), thread_count};
        program->run_batches(&batch, 1);
        copies.clear();
    }

    void run_callback() {
        std::optional<std::string> failure;
        const auto call_python = [&] {
            const int state = python.acquire_gil();
            void *result = python.call_object(program->callback);
            if (!result) {
                python.append_item(program->errors, result = python.take_exception());
                void *text = python.get_repr(result);
                const char *utf8 = text ? python.encode_utf8(text) : nullptr;
                failure = utf8 ? utf8 : "";
                python.drop_reference(text);
            }
            python.drop_reference(result);
            python.restore_gil(state);
        };
        // Python raises KeyboardInterrupt only on its main thread, so it cannot interrupt the stages.
        if (program->runs_on_caller) call_python();
        else std::thread(call_python).join();
        if (failure) throw std::runtime_error("optdsl: a matrix stage of the update raised " + *failure);
    }
};

}  // namespace
