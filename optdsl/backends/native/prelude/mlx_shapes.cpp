// Makes any subgraph usable in mx.compile(shapeless=True), which needs shape inference from every
// primitive. Custom GPU kernels, slices and bit casts have none. Requires mlx_primitive.cpp.
#include <unordered_set>

namespace {

// Runs another primitive, on inputs of the shapes that it was traced with.
struct StaticShapes : mx::Primitive {
    std::shared_ptr<mx::Primitive> inner;
    std::vector<mx::Shape> input_shapes, shapes;

    explicit StaticShapes(const mx::array &node) : Primitive(node.primitive().stream()), inner(node.primitive_ptr()) {
        for (const mx::array &input : node.inputs()) input_shapes.push_back(input.shape());
        for (const mx::array &output : node.outputs()) shapes.push_back(output.shape());
    }

    const char *name() const override { return inner->name(); }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &inputs) override {
        check_shapes(inputs, input_shapes);
        return shapes;
    }

    void eval_cpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        inner->eval_cpu(inputs, outputs);
    }

    void eval_gpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        inner->eval_gpu(inputs, outputs);
    }
};

bool can_infer_shapes(const mx::array &node) try {
    return node.primitive().output_shapes(node.inputs()), true;
} catch (const std::exception &) {
    return false;
}

}  // namespace

// Wraps the primitives between the first `input_count` of the `count` arrays and the others.
extern "C" void od_pin_shapes(void *arrays, int64_t input_count, int64_t count) {
    std::unordered_set<std::uintptr_t> visited;
    std::vector<mx::array> pending;
    for (int64_t index = 0; index < count; index++) {
        if (index < input_count) visited.insert(get_array(arrays, index).id());
        else pending.push_back(get_array(arrays, index));
    }
    // An update's constants depend on the shapes, so its last operations always check theirs.
    std::unordered_set<std::uintptr_t> outputs;
    for (const mx::array &output : pending) outputs.insert(output.id());
    while (!pending.empty()) {
        const mx::array node = std::move(pending.back());
        pending.pop_back();
        if (!node.has_primitive() || !visited.insert(node.id()).second) continue;
        pending.insert(pending.end(), node.inputs().begin(), node.inputs().end());
        if (typeid(node.primitive()) == typeid(StaticShapes)) continue;
        if (!outputs.contains(node.id()) && can_infer_shapes(node)) continue;
        const auto wrapper = std::make_shared<StaticShapes>(node);
        for (const mx::array &output : node.outputs()) output.primitive_ptr() = wrapper;
    }
}
