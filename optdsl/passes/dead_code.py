"""Dead code elimination: removes the nodes and states that cannot affect the program's result."""

from dataclasses import replace

from optdsl.ir.nodes import Node, Program, collect_ancestors
from optdsl.ir.ops import OpKind


def eliminate_dead_code(program: Program) -> Program:
    state_nodes = set(program.state_nodes)
    next_values = {output.target: output.value for output in program.outputs}
    worklist = [value for target, value in next_values.items() if target not in state_nodes]
    worklist += [node for node in program.body if node.op.kind is OpKind.GLOBAL]
    worklist += [leaf for leaf in program.state_nodes if leaf.key in program.pinned_keys]
    live: set[Node] = set()
    while worklist:
        reachable = collect_ancestors(worklist, stop=live.__contains__)
        newly_live = [node for node in reachable if node not in live]
        live.update(newly_live)
        # Reading a state makes its next value live too.
        worklist = [next_values[node] for node in newly_live if node in next_values]
    outputs = tuple(
        output
        for output in program.outputs
        if output.value is not output.target
        and (output.target in live or output.target not in state_nodes)
    )
    live_states = tuple(leaf for leaf in program.state_nodes if leaf in live)
    # These states are allocated, so they must be updated even if a later pass removes a reader.
    pinned_keys = frozenset(leaf.key for leaf in live_states)
    program = replace(program, outputs=outputs, state_nodes=live_states, pinned_keys=pinned_keys)
    used_nodes = set(collect_ancestors(program.get_roots()))
    return replace(program, body=tuple(node for node in program.body if node in used_nodes))
