// Skips a collective at run time. MLX's graphs have no control flow, and ranks whose compiled steps
// differ would otherwise wait for messages of different sizes. Requires mlx_primitive.cpp.

namespace {

// Runs another primitive if the last input is true, and otherwise outputs zeros.
struct Conditional : mx::Primitive {
    std::shared_ptr<mx::Primitive> inner;

    explicit Conditional(const mx::array &node) : Primitive(node.primitive().stream()), inner(node.primitive_ptr()) {}

    const char *name() const override { return inner->name(); }

    void eval_cpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        if (!read_condition(inputs)) return fill_zeros(outputs[0]);
        inner->eval_cpu({inputs.begin(), inputs.end() - 1}, outputs);
        // Otherwise a GPU consumer would wait for the network inside a command buffer.
        drain_stream(stream());
    }

    void eval_gpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        if (!read_condition(inputs)) return fill_zeros(outputs[0]);
        inner->eval_gpu({inputs.begin(), inputs.end() - 1}, outputs);
    }

    bool read_condition(const std::vector<mx::array> &inputs) {
        drain_stream(stream());
        return *inputs.back().data<bool>();
    }

    static void fill_zeros(mx::array &output) {
        output.set_data(mx::allocator::malloc(output.nbytes()));
        std::fill_n(output.data<char>(), output.nbytes(), 0);
    }
};

}  // namespace

// `arrays` lists an unevaluated node with one output, which is replaced, and a Boolean scalar.
extern "C" void od_make_conditional(void *arrays) {
    mx::array &node = get_array(arrays, 0);
    std::vector<mx::array> inputs = node.inputs();
    inputs.push_back(get_array(arrays, 1));
    node = mx::array(node.shape(), node.dtype(), std::make_shared<Conditional>(node), std::move(inputs));
}
