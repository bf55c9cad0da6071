// Counts the calls of a compiled function, which captures no state. Requires mlx_primitive.cpp.
#include <atomic>

namespace {

// Its inputs are never read. They only make the node part of the trace.
struct CallCounter : CpuPrimitive {
    std::atomic<uint32_t> count = 0;

    using CpuPrimitive::CpuPrimitive;

    const char *name() const override { return "CallCounter"; }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &) override { return {mx::Shape{}}; }

    void eval_cpu(const std::vector<mx::array> &, std::vector<mx::array> &outputs) override {
        outputs[0].set_data(mx::allocator::malloc(sizeof(uint32_t)));
        *outputs[0].data<uint32_t>() = count++;
    }
};

}  // namespace

// Assigns a `CallCounter` of the `input_count` arrays after the first to the first.
extern "C" void od_count_calls(void *arrays, int64_t input_count) {
    std::vector<mx::array> inputs;
    for (int64_t index = 1; index <= input_count; index++) inputs.push_back(get_array(arrays, index));
    const auto primitive = std::make_shared<CallCounter>(mx::default_stream(mx::Device::cpu));
    get_array(arrays, 0) = mx::array(mx::Shape{}, mx::uint32, primitive, std::move(inputs));
}
