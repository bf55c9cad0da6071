// Raises an error from inside MLX's graph, where no Python runs. Requires mlx_primitive.cpp.

namespace {

using Phrases = std::vector<std::vector<std::string>>;

// Outputs its first input. The others are int32 scalars, of which the first is nonzero to raise.
// Each later one selects one of its phrases for the message, or is printed if it has none.
struct RaiseIf : CpuPrimitive {
    Phrases phrases;

    RaiseIf(mx::Stream stream, Phrases phrases) : CpuPrimitive(stream), phrases(std::move(phrases)) {}

    const char *name() const override { return "RaiseIf"; }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &inputs) override { return {inputs[0].shape()}; }

    void eval_cpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        // An evaluation that this has ended is resumed by the next one, which must succeed.
        if (outputs[0].data_shared_ptr()) return;
        // A queued task could throw without this wait. But MLX 0.32 would rethrow its exception while
        // queueing another operation, and then run that operation twice.
        drain_stream(stream());
        outputs[0].copy_shared_buffer(inputs[0]);
        if (!*inputs[1].data<int32_t>()) return;
        std::string message;
        for (size_t part = 0; part < phrases.size(); part++) {
            const int32_t index = *inputs[2 + part].data<int32_t>();
            message += phrases[part].empty() ? std::to_string(index) : phrases[part].at(index);
        }
        throw std::runtime_error(message);
    }
};

}  // namespace

// Replaces the first of `arrays` by a `RaiseIf` of all of them. `texts` has the
// phrases of each of the `part_count` parts, each list followed by null.
extern "C" void od_raise_if(void *arrays, const char *const *texts, int64_t part_count) {
    Phrases phrases(part_count);
    for (std::vector<std::string> &part : phrases)
        while (const char *text = *texts++) part.push_back(text);
    std::vector<mx::array> inputs;
    for (int64_t index = 0; index < 2 + part_count; index++) inputs.push_back(get_array(arrays, index));
    const auto primitive = std::make_shared<RaiseIf>(mx::default_stream(mx::Device::cpu), std::move(phrases));
    get_array(arrays, 0) = mx::array(inputs[0].shape(), inputs[0].dtype(), primitive, inputs);
}
