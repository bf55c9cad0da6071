// Orders a lazy training step so that each segment of the model is updated during the backward
// pass. Requires mlx_primitive.cpp.
//
// MLX builds its tape breadth first from the outputs, so only an edge of the graph can force an
// order. Each node gets a stage. Stage 2k has the gradients of segment k and the remaining readers
// of its old parameters, and stage 2k + 1 has its update. A barrier depends on all of one stage,
// and the first nodes of the next stage depend on the barrier. No input has a later stage than its
// consumer, so the new edges form no cycle.
//
// A new edge must not change what mx.compile merges or fuses, because that can change the rounding.
#include <string_view>
#include <unordered_map>
#include <unordered_set>

namespace {

// The primitives that mx.compile fuses or removes.
const std::unordered_set<std::string_view> FUSABLE_NAMES = {
    "Abs", "Add", "ArcCos", "ArcCosh", "ArcSin", "ArcSinh", "ArcTan", "ArcTan2", "ArcTanh", "AsType", "BitwiseAnd",
    "BitwiseInvert", "BitwiseOr", "BitwiseXor", "Broadcast", "Ceil", "Conjugate", "Copy", "Cos", "Cosh", "Divide",
    "Equal", "Erf", "ErfInv", "Exp", "Expm1", "Floor", "FloorDivide", "Greater", "GreaterEqual", "Imag", "LeftShift",
    "Less", "LessEqual", "Log", "Log10", "Log1p", "Log2", "LogAddExp", "LogicalAnd", "LogicalNot", "LogicalOr",
    "Maximum", "Minimum", "Multiply", "NaNEqual", "Negative", "NotEqual", "Power", "Real", "Remainder", "RightShift",
    "Round", "Rsqrt", "Select", "Sigmoid", "Sign", "Sin", "Sinh", "Sqrt", "Square", "StopGradient", "Subtract", "Tan",
    "Tanh"};
// The primitives whose outputs may share the buffers of their first inputs.
const std::unordered_set<std::string_view> VIEW_NAMES = {
    "AsStrided", "Broadcast", "BroadcastAxes", "Contiguous", "Copy", "Depends", "ExpandDims", "Flatten", "Reshape",
    "Slice", "Split", "Squeeze", "StopGradient", "Transpose", "Unflatten", "View"};
constexpr int64_t NO_NODE = -1, NO_STAGE = INT64_MAX;

bool is_lazy(const mx::array &array) { return array.has_primitive() && array.status() == mx::array::Status::unscheduled; }

std::string_view get_name(const mx::array &array) { return is_lazy(array) ? array.primitive().name() : ""; }

// mx.grad passes its function a copy of each lazy parameter.
const mx::array &strip_copies(const mx::array &array) {
    return get_name(array) == "Copy" ? strip_copies(array.inputs()[0]) : array;
}

// mx.compile merges such arrays, and prints them into its kernels.
bool is_scalar_constant(const mx::array &array) { return array.size() == 1 && array.data_shared_ptr(); }

uint64_t combine_hashes(uint64_t first, uint64_t second) { return (first ^ first >> 29) * 0x9e3779b97f4a7c15 + second; }

// Evaluated arrays at one address have one key: mx.grad makes a new array for an evaluated parameter.
uint64_t get_key(const mx::array &array) {
    const auto &data = array.data_shared_ptr();
    return data ? combine_hashes((uintptr_t)data.get(), array.offset()) : array.id();
}

// Outputs its first input, after the others.
struct Barrier : mx::Primitive {
    // MLX allocates outputs dozens of operations ahead of the CPU stream, and the queued operations
    // hold their inputs, which prevents donation.
    bool drains_cpu_stream;

    Barrier(mx::Stream stream, bool drains_cpu_stream) : Primitive(stream), drains_cpu_stream(drains_cpu_stream) {}

    const char *name() const override { return "Barrier"; }

    std::vector<mx::Shape> output_shapes(const std::vector<mx::array> &inputs) override { return {inputs[0].shape()}; }

    void eval_cpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        if (drains_cpu_stream) drain_stream(stream());
        eval_gpu(inputs, outputs);
    }

    void eval_gpu(const std::vector<mx::array> &inputs, std::vector<mx::array> &outputs) override {
        outputs[0].copy_shared_buffer(inputs[0]);
    }
};

mx::array add_barrier(const std::vector<mx::array> &inputs, mx::Stream stream, bool drains_cpu_stream) {
    return mx::array(inputs[0].shape(), inputs[0].dtype(), std::make_shared<Barrier>(stream, drains_cpu_stream), inputs);
}

// One operation that has yet to run, with all of its outputs.
struct GraphNode {
    mx::array array;
    std::vector<int64_t> inputs;  // node indices, or NO_NODE
    bool is_fusable, is_view;
    bool is_stored;               // mx.compile computes it into a buffer
    int64_t depth = 1, stage = NO_STAGE;
    uint64_t hash = 0;            // equal for nodes that mx.compile may merge
};

struct Graph {
    std::vector<GraphNode> nodes;  // inputs first

    int64_t find_node(const mx::array &array) const {
        const auto entry = indices.find(array.id());
        return entry == indices.end() ? NO_NODE : entry->second;
    }

    void add_ancestors(const mx::array &root) {
        std::vector<std::pair<const mx::array *, size_t>> stack = {{&root, 0}};
        while (!stack.empty()) {
            const auto [array, position] = stack.back();
            const bool is_new = position || (is_lazy(*array) && find_node(*array) == NO_NODE);
            if (is_new && position < array->inputs().size()) {
                stack.back().second++;
                stack.push_back({&array->inputs()[position], 0});
                continue;
            }
            if (is_new) add_node(*array);
            stack.pop_back();
        }
    }

    // Returns the nodes that need the buffer of `parameter`, and that of `gradient`.
    std::vector<int64_t> list_dependencies(const mx::array &parameter, const mx::array &gradient) const {
        std::vector<int64_t> found;
        if (find_node(gradient) != NO_NODE) found.push_back(find_node(gradient));
        std::vector<uint64_t> pending = {get_key(strip_copies(parameter))};
        std::unordered_set<uint64_t> visited;
        while (!pending.empty()) {
            const auto entry = consumers.find(pending.back());
            pending.pop_back();
            if (entry == consumers.end() || !visited.insert(entry->first).second) continue;
            for (const auto [index, position] : entry->second) {
                const GraphNode &node = nodes[index];
                found.push_back(index);
                if (node.is_stored && !node.is_view) continue;
                // Each output of `Depends` is the input at its position.
                const bool is_positional = get_name(node.array) == "Depends";
                for (const mx::array &output : node.array.outputs())
                    if (!is_positional || output.sibling_position() == position) pending.push_back(output.id());
            }
        }
        return found;
    }

    // Gives each node the earliest stage of its consumers, unless its own is earlier.
    void propagate_stages() {
        for (int64_t index = nodes.size(); index--;)
            for (int64_t input : nodes[index].inputs)
                if (input != NO_NODE) nodes[input].stage = std::min(nodes[input].stage, nodes[index].stage);
    }

  private:
    std::unordered_map<uint64_t, int64_t> indices;
    std::unordered_map<uint64_t, std::vector<std::pair<int64_t, int64_t>>> consumers;  // node indices and positions

    void add_node(const mx::array &array) {
        const std::string_view name = get_name(array);
        const bool is_fusable = FUSABLE_NAMES.contains(name);
        GraphNode node = {array, {}, is_fusable, VIEW_NAMES.contains(name), !is_fusable};
        node.inputs.reserve(array.inputs().size());
        node.hash = combine_hashes(std::hash<std::string_view>()(name), array.nbytes());
        for (const mx::array &input : array.inputs()) {
            const int64_t index = find_node(input);
            consumers[get_key(input)].push_back({nodes.size(), node.inputs.size()});
            node.inputs.push_back(index);
            if (index == NO_NODE) {
                node.hash = combine_hashes(node.hash, is_scalar_constant(input) ? 0 : input.id());
                continue;
            }
            node.hash = combine_hashes(node.hash, nodes[index].hash + input.sibling_position());
            node.depth = std::max(node.depth, nodes[index].depth + 1);
            nodes[index].is_stored |= !is_fusable;
        }
        if (name == "Copy" || name == "StopGradient")
            node.hash = node.inputs[0] == NO_NODE ? array.inputs()[0].id() : nodes[node.inputs[0]].hash;
        indices[array.id()] = nodes.size();
        for (const mx::array &sibling : array.siblings()) indices[sibling.id()] = nodes.size();
        nodes.push_back(std::move(node));
    }
};

// The Python lists of a step: its parameters before the update, their gradients, and the values of
// the loss function.
struct BackwardPass : Graph {
    BackwardPass(void *gradients, int64_t count, void *losses, int64_t loss_count) {
        for (int64_t index = 0; index < loss_count; index++) add_ancestors(get_array(losses, index));
        // A loss may read every old parameter, as a penalty does.
        for (GraphNode &node : nodes) node.stage = 0;
        for (int64_t index = 0; index < count; index++) add_ancestors(get_array(gradients, index));
    }
};

// Gives each node from `first` on that depends on a gradient the earliest stage that its inputs allow.
void assign_update_stages(Graph &graph, size_t first, const std::unordered_map<uint64_t, int64_t> &update_stages) {
    std::vector<int64_t> earliest;
    for (GraphNode &node : graph.nodes) {
        const bool is_update = earliest.size() >= first;
        int64_t stage = is_update ? 0 : node.stage;
        bool reads_gradient = false;
        for (size_t position = 0; is_update && position < node.inputs.size(); position++) {
            if (const int64_t input = node.inputs[position]; input != NO_NODE) {
                stage = std::max(stage, earliest[input]);
                reads_gradient |= input >= first && graph.nodes[input].stage != NO_STAGE;
            }
            if (const auto entry = update_stages.find(node.array.inputs()[position].id()); entry != update_stages.end())
                stage = std::max(stage, entry->second), reads_gradient = true;
        }
        if (reads_gradient) node.stage = stage;
        earliest.push_back(stage);
    }
}

// Returns the barrier that precedes each stage. It depends on the last stored nodes of earlier ones.
std::vector<mx::array> add_stage_barriers(const Graph &graph, int64_t stage_count) {
    std::vector<std::vector<mx::array>> last_arrays(stage_count);
    std::vector<bool> is_awaited(graph.nodes.size());
    for (int64_t index = graph.nodes.size(); index--;) {
        const GraphNode &node = graph.nodes[index];
        if (node.stage == NO_STAGE || !(is_awaited[index] || node.is_stored)) continue;
        if (!is_awaited[index]) last_arrays[node.stage].push_back(node.array);
        for (int64_t input : node.inputs)
            if (input != NO_NODE && graph.nodes[input].stage == node.stage) is_awaited[input] = true;
    }
    std::vector<mx::array> barriers = {mx::array(true)};
    for (std::vector<mx::array> &inputs : last_arrays) {
        if (inputs.empty()) {
            barriers.push_back(barriers.back());
            continue;
        }
        // A GPU stream rejects float64 inputs.
        mx::Stream stream = inputs[0].primitive().stream();
        for (const mx::array &input : inputs)
            if (input.primitive().stream().device == mx::Device::cpu) stream = input.primitive().stream();
        inputs.insert(inputs.begin(), barriers.back());
        barriers.push_back(add_barrier(inputs, stream, true));
    }
    return barriers;
}

// Makes `node` wait for `barrier`. Returns false if no input of it is certain to be in a buffer.
bool try_add_dependency(const GraphNode &node, const mx::array &barrier) {
    for (size_t position = 0; position < node.inputs.size(); position++) {
        const mx::array input = node.array.inputs()[position];
        const bool may_be_fused = node.is_fusable && FUSABLE_NAMES.contains(get_name(strip_copies(input)));
        if (may_be_fused || is_scalar_constant(input)) continue;
        const mx::array delayed = add_barrier({input, barrier}, node.array.primitive().stream(), false);
        for (mx::array &output : node.array.outputs()) output.inputs()[position] = delayed;
        return true;
    }
    return false;
}

void add_stage_dependencies(const Graph &graph, const std::vector<mx::array> &barriers) {
    std::unordered_map<uint64_t, int64_t> hash_counts;
    for (const GraphNode &node : graph.nodes) hash_counts[node.hash] += !node.is_view;
    std::vector<bool> is_ordered;
    for (const GraphNode &node : graph.nodes) {
        const bool has_ordered_input = std::any_of(node.inputs.begin(), node.inputs.end(), [&](int64_t input) {
            return input != NO_NODE && is_ordered[input] && graph.nodes[input].stage == node.stage;
        });
        const bool can_wait = node.stage && node.stage != NO_STAGE && !node.is_view && hash_counts[node.hash] == 1;
        is_ordered.push_back(has_ordered_input || (can_wait && try_add_dependency(node, barriers[node.stage])));
    }
}

}  // namespace

// Writes, for each parameter, the length of the longest path to its gradient or to one of its readers.
extern "C" void od_measure_depths(void *parameters, void *gradients, int64_t count, void *losses, int64_t loss_count,
                                  int64_t *depths) {
    const BackwardPass graph(gradients, count, losses, loss_count);
    for (int64_t index = 0; index < count; index++)
        for (int64_t node : graph.list_dependencies(get_array(parameters, index), get_array(gradients, index)))
            depths[index] = std::max(depths[index], graph.nodes[node].depth);
}

// `segments` has an index for each parameter. `results` are the new parameters and the new state.
extern "C" void od_order_updates(void *parameters, void *gradients, int64_t count, void *losses, int64_t loss_count,
                                 const int64_t *segments, void *results, int64_t result_count) {
    BackwardPass graph(gradients, count, losses, loss_count);
    std::unordered_map<uint64_t, int64_t> update_stages;  // by the gradient's id
    for (int64_t index = 0; index < count; index++) {
        const mx::array &gradient = get_array(gradients, index);
        for (int64_t node : graph.list_dependencies(get_array(parameters, index), gradient))
            graph.nodes[node].stage = std::min(graph.nodes[node].stage, 2 * segments[index]);
        update_stages[gradient.id()] = std::max(update_stages[gradient.id()], 2 * segments[index] + 1);
    }
    graph.propagate_stages();
    const size_t first_update = graph.nodes.size();
    for (int64_t index = 0; index < result_count; index++) {
        graph.add_ancestors(get_array(results, index));
        if (const int64_t node = graph.find_node(get_array(results, index)); node != NO_NODE) graph.nodes[node].is_stored = true;
    }
    assign_update_stages(graph, first_update, update_stages);
    graph.propagate_stages();
    add_stage_dependencies(graph, add_stage_barriers(graph, 2 * *std::max_element(segments, segments + count) + 2));
}
