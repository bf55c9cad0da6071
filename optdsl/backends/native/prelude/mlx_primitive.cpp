// The MLX primitive that runs a program, and its entry points. Requires mlx_program.cpp.
//
// Each output of an MLX primitive holds its own copy of the input list, which takes quadratic time
// and prevents donation. So `FusedUpdate` has one output, a token that owns the results, and
// `ExtractResults` nodes output them.

namespace {

constexpr size_t RESULTS_PER_NODE = 8;
// mx.compile compares the consumers of an array in pairs, so a token has a bounded number.
constexpr size_t RESULTS_PER_TOKEN = 32 * RESULTS_PER_NODE;

// Waits until every operation queued on the stream has run and released its inputs.
void drain_stream(mx::Stream stream) {
    GilRelease release;
    // The CPU stream may wait for GPU work that MLX has not committed yet.
    for (const mx::Stream &other : mx::get_streams()) {
        try {
            if (other.device == mx::Device::gpu) mx::synchronize(other);
        } catch (const std::runtime_error &error) {
            // The stream may belong to another thread.
            if (!std::strstr(error.what(), "in current thread")) throw;
        }
    }
    mx::synchronize(stream);
}

void check_shapes(const std::vector<mx::array> &inputs, const std::vector<mx::Shape> &shapes) {
    for (size_t index = 0; index < inputs.size(); index++)
        if (inputs[index].shape() != shapes[index])
            throw std::invalid_argument(
                "optdsl: with shapeless=True, the parameters, gradients and state must keep the"
                " shapes that were traced; compile the step again for other shapes");
}

struct CpuPrimitive : mx::Primitive {
    using Primitive::Primitive;
    void eval_gpu(const std::vector<mx::array> &, std::vector<mx::array> &) override {
        throw std::runtime_error("optdsl: native kernels need a CPU stream");
    }
};

struct FusedUpdate : CpuPrimitive {
    std::shared_ptr<PrimitiveProgram> program;

    FusedUpdate(mx::Stream stream, std::shared_ptr<PrimitiveProgram> program)
        : CpuPrimitive(stream), program(std::move(program)) {}

    const char *name() const override { return "FusedUpdate"; }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &inputs) override {
        check_shapes(inputs, program->shapes);
        return {{1}};
    }

    void eval_cpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        if (outputs[0].data_shared_ptr())
            throw std::runtime_error("optdsl: this update failed after it started writing, and cannot be repeated");
        // This throws on a thread that does not own the stream, before anything has changed.
        mx::cpu::CommandEncoder &encoder = mx::cpu::get_command_encoder(stream());
        if (program->callback || count_shared_bytes(inputs) > ArrayCopy::CHUNK_BYTES) drain_stream(stream());
        auto job = std::make_shared<Job>(
            program, [&](int64_t index) -> const mx::array & { return inputs[index]; },
            [&](int64_t index) { return can_donate(inputs[index]); });
        auto token = std::make_shared<mx::allocator::Data>(mx::allocator::malloc(sizeof(void *)));
        auto results = std::make_shared<std::vector<mx::array>>(job->results);
        outputs[0].set_data(mx::allocator::Data(token->buffer(), [token, results](mx::allocator::Buffer) {}));
        *outputs[0].data<std::vector<mx::array> *>() = results.get();
        // A callback needs the GIL, which a caller might hold while it waits for the stream.
        if (program->callback) job->run_kernels();
        else encoder.dispatch([job] { job->run_kernels(); });
    }

    // Queued operations, such as the backward pass, hold the buffers of their inputs until they run.
    int64_t count_shared_bytes(const std::vector<mx::array> &inputs) const {
        int64_t bytes = 0;
        for (int64_t index : program->outputs)
            if (index < program->input_count && inputs[index].data_shared_ptr().use_count() > 1)
                bytes += inputs[index].nbytes();
        return bytes;
    }
};

struct ForwardToken : CpuPrimitive {
    using CpuPrimitive::CpuPrimitive;

    const char *name() const override { return "ForwardToken"; }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &) override { return {{1}}; }

    void eval_cpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        outputs[0].copy_shared_buffer(inputs[0]);
    }
};

struct ExtractResults : CpuPrimitive {
    size_t first;
    std::vector<mx::Shape> shapes;

    ExtractResults(mx::Stream stream, size_t first, std::vector<mx::Shape> shapes)
        : CpuPrimitive(stream), first(first), shapes(std::move(shapes)) {}

    const char *name() const override { return "ExtractResults"; }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &) override { return shapes; }

    void eval_cpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        const std::vector<mx::array> &results = **inputs[0].data<std::vector<mx::array> *>();
        for (size_t index = 0; index < outputs.size(); index++)
            outputs[index].copy_shared_buffer(results[first + index]);
    }
};

mx::array &get_array(void *list, int64_t index) {
    return *(mx::array *)((char *)python.get_item(list, index) + OD_ARRAY_OFFSET);
}

// Makes each Python object in `results` a lazy output of the program.
void build_graph(const std::shared_ptr<PrimitiveProgram> &program, void *inputs, void *results) {
    const mx::Stream stream = mx::default_stream(mx::Device::cpu);
    std::vector<mx::array> arrays;
    for (int64_t index = 0; index < program->input_count; index++) arrays.push_back(get_array(inputs, index));
    const mx::array root({1}, mx::uint64, std::make_shared<FusedUpdate>(stream, program), std::move(arrays));
    mx::array token = root;
    for (size_t first = 0, count = program->outputs.size(); first < count; first += RESULTS_PER_NODE) {
        if (first && first % RESULTS_PER_TOKEN == 0)
            token = mx::array({1}, mx::uint64, std::make_shared<ForwardToken>(stream), {root});
        std::vector<mx::Shape> shapes;
        std::vector<mx::Dtype> dtypes;
        for (size_t index = first; index < std::min(first + RESULTS_PER_NODE, count); index++) {
            shapes.push_back(program->shapes[program->outputs[index]]);
            dtypes.push_back(program->dtypes[program->outputs[index]]);
        }
        auto outputs = mx::array::make_arrays(shapes, dtypes, std::make_shared<ExtractResults>(stream, first, shapes), {token});
        for (size_t index = 0; index < outputs.size(); index++) get_array(results, first + index) = outputs[index];
    }
}

// Evaluates the primitive without MLX's scheduler, which costs more than a small update.
void run_directly(const std::shared_ptr<PrimitiveProgram> &program, void *inputs, void *results, bool is_donating) {
    Job job(
        program, [&](int64_t index) -> const mx::array & { return get_array(inputs, index); },
        [&](int64_t index) {
            const mx::array &input = get_array(inputs, index);
            return is_donating && !input.has_primitive() && can_donate(input);
        });
    // MLX's thread may only just have released a donated buffer.
    std::atomic_thread_fence(std::memory_order_acquire);
    {
        // While buffers are overwritten, the GIL keeps other threads from reading them.
        std::optional<GilRelease> release;
        if (!is_donating) release.emplace();
        job.run_kernels();
    }
    for (size_t index = 0; index < job.results.size(); index++) get_array(results, index) = std::move(job.results[index]);
}

void release_owners() {
    std::unique_lock lock(released_mutex);
    const std::vector<void *> owners = std::exchange(released_owners, {});
    lock.unlock();
    for (void *owner : owners) python.drop_reference(owner);
}

thread_local std::string last_error;

}  // namespace

extern "C" {

enum { LAZY_MODE, COPYING_MODE, DONATING_MODE };
enum { COMPLETED, SHARED_INPUT, SIZE_MISMATCH, FAILED };

void od_initialize(const PythonApi *api) { python = *api; }

const char *od_get_error() { return last_error.c_str(); }

// `examples` lists an array with the shape and dtype of each operand.
std::shared_ptr<PrimitiveProgram> *od_create_program(const PrimitiveSpec *spec, void *examples) {
    release_owners();
    auto program = std::make_shared<PrimitiveProgram>();
    static_cast<PrimitiveSpec &>(*program) = *spec;
    python.add_reference(program->owner);
    for (int64_t index = 0; index < program->operands.count; index++) {
        const int64_t use = program->operands.rows[index].use;
        program->shapes.push_back(get_array(examples, index).shape());
        program->dtypes.push_back(get_array(examples, index).dtype());
        program->input_count += use != OUTPUT;
        if (use == UPDATED || use == OUTPUT) program->outputs.push_back(index);
    }
    return new std::shared_ptr<PrimitiveProgram>(program);
}

void od_release_program(std::shared_ptr<PrimitiveProgram> *program) {
    delete program;
    release_owners();
}

// Assigns the program's outputs to the Python objects in `results`, and calls `commit`. If `reference_count` is
// positive, an updated input's object must have at most that many references and no weak ones.
int64_t od_compute_outputs(const std::shared_ptr<PrimitiveProgram> *handle, void *inputs, void *results, int64_t mode,
                 int64_t reference_count, void *commit) try {
    const std::shared_ptr<PrimitiveProgram> &program = *handle;
    for (int64_t index = 0; index < program->input_count; index++) {
        const Operand &operand = program->operands.rows[index];
        if (operand.use != SCALARS && (int64_t)get_array(inputs, index).nbytes() != operand.bytes) return SIZE_MISMATCH;
        const char *object = (const char *)python.get_item(inputs, index);
        if (reference_count && operand.use == UPDATED &&
            (*(const intptr_t *)object > reference_count || *(void *const *)(object + OD_WEAK_LIST_OFFSET)))
            return SHARED_INPUT;
    }
    if (mode == LAZY_MODE) build_graph(program, inputs, results);
    else run_directly(program, inputs, results, mode == DONATING_MODE);
    python.drop_reference(python.call_object(commit));
    return COMPLETED;
} catch (const std::exception &error) {
    last_error = error.what();
    return FAILED;
}

// Reads an array's dtype and shape for the tree guard, and returns its status.
int od_inspect_mlx(const char *object, int64_t use, ArrayInfo *info) {
    const mx::array &array = *(const mx::array *)(object + OD_ARRAY_OFFSET);
    if (*(const int32_t *)(object + OD_OBJECT_HEADER_SIZE) != OD_ARRAY_OFFSET || array.ndim() > MAX_RANK) return MISMATCHED;
    info->dtype = (int64_t)array.dtype().val(), info->rank = array.ndim();
    std::copy(array.shape().begin(), array.shape().end(), info->shape);
    if (use == CHECKED || use == OUTPUT) return USABLE;
    // An event may carry an error, which `is_available` would consume before mx.eval could raise it.
    return array.event().valid() || !array.is_available() ? LAZY : USABLE;
}

// The kernel of the self-test. `buffers` holds a target, a source and a factor.
void od_add_scaled(const void *buffers, int64_t index) {
    float *const *arrays = (float *const *)buffers;
    arrays[0][index] += arrays[1][index] * ((const double *)buffers)[2];
}
}
