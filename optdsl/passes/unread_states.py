"""Finds and removes running averages whose old value is multiplied by 0, as with `beta1 = 0`.

If the coefficient changes during a run, the average restarts from 0. So a state is kept if that
would be harmful: if it has another initial value, or if it is a divisor, as a second moment is.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from optdsl.ir.nodes import Node, Program, collect_ancestors, make_constant, rewrite_program
from optdsl.ir.ops import BindingTime, Op
from optdsl.passes.dead_code import eliminate_dead_code

type Coefficients = tuple[tuple[Node, float], ...]
"""Scalars that depend only on arguments, each with the value at which a state is unread."""
type _Users = Mapping[Node, Sequence[Node]]

_ROOT_OPS = (Op.SQRT, Op.RSQRT, Op.LOG, Op.POWER, Op.EIGH)
_SIGN_DISCARDING_OPS = (Op.ABS, Op.SIGN, Op.MATMUL)


def find_state_coefficients(program: Program) -> dict[str, Coefficients]:
    """Return, by label, the coefficients of each tensor state that could be omitted."""
    pinned_keys, program = program.pinned_keys, eliminate_dead_code(program)
    users = defaultdict[Node, list[Node]](list)
    for node in program.body:
        for operand in dict.fromkeys(node.operands):
            users[operand].append(node)
    stored_values, results = [output.value for output in program.outputs], {}
    for output in program.outputs:
        leaf = output.target
        is_candidate = leaf.op is Op.STATE and leaf.is_tensor and leaf.value == 0
        if not is_candidate or leaf.key in pinned_keys or leaf in stored_values:
            continue
        # A step that is skipped stores the old value, through a chain of branches.
        branches = collect_ancestors([output.value], stop=lambda node: not node.is_branch)
        branches = [node for node in branches if node.is_branch and leaf in node.operands]
        reads = [node for node in users[leaf] if node not in branches]
        terms = [_find_coefficients(leaf, node, users) for node in reads]
        if (
            reads
            and all(terms)
            and all(_is_only_stored(node, output.value, users) for node in branches)
            and sum(value in branches for value in stored_values) <= (output.value in branches)
            and not set(reads).isdisjoint(collect_ancestors([output.value]))
            and not any(_is_divisor(node, users) for node in reads)
        ):
            results[leaf.label] = tuple(pair for term in terms for pair in term)
    return results


def remove_states(program: Program, labels: Collection[str]) -> Program:
    """Return `program` with zeros in place of the states `labels`, which it no longer stores."""
    leaves = {node for node in program.state_nodes if node.op is Op.STATE and node.label in labels}

    def replace_leaf(node: Node) -> Node:
        return Node(Op.BROADCAST, (make_constant(0),), node.type) if node in leaves else node

    return replace(
        program := rewrite_program(program, replace_leaf),
        outputs=tuple(output for output in program.outputs if output.target not in leaves),
        state_nodes=tuple(node for node in program.state_nodes if node not in leaves),
    )


def _is_only_stored(node: Node, stored_value: Node, users: _Users) -> bool:
    while node is not stored_value and len(users[node]) == 1 and users[node][0].is_branch:
        node = users[node][0]
    return node is stored_value and not users[node]


def _find_coefficients(leaf: Node, read: Node, users: _Users) -> Coefficients:
    """Return the values at which `read` has no effect, or nothing if there are none."""
    if read.op is Op.MULTIPLY:
        return _list_factors(read, leaf, 0)
    # `lerp(a, b, t)` is `a + t * (b - a)`.
    for difference in (node for node in users[leaf] if node.op is Op.SUBTRACT):
        match users[difference]:
            case [Node(op=Op.MULTIPLY) as product] if difference.operands[0] is leaf:
                if read is difference:
                    return _list_factors(product, difference, 0)
            case [Node(op=Op.MULTIPLY) as product] if len(users[product]) == 1:
                (total,) = users[product]
                is_lerp = total.op is Op.ADD and total.operands == (leaf, product)
                if is_lerp and read in (difference, total):
                    return _list_factors(product, difference, 1)
    return ()


def _list_factors(product: Node, operand: Node, value: float) -> Coefficients:
    """Return each value that the other operand of `product` can have, if all of them are static."""
    factor = product.operands[product.operands[0] is operand]
    sides = list(_iterate_sides(factor))
    is_static = all(side.binding_time <= BindingTime.ARGUMENT for side in sides)
    return tuple((side, value) for side in sides) if is_static else ()


def _iterate_sides(root: Node) -> Iterator[Node]:
    stack, visited = [root], set()
    while stack:
        if (node := stack.pop()) in visited:
            continue
        visited.add(node)
        if node.is_branch and node.binding_time > BindingTime.ARGUMENT:
            stack += node.operands[1:]
        else:
            yield node


def _is_divisor(root: Node, users: _Users) -> bool:
    """Return whether `root` reaches a root or a denominator without losing its sign."""
    stack, visited = [root], {root}
    while stack:
        operand = stack.pop()
        for user in users[operand]:
            is_square = (user.op is Op.MULTIPLY and user.operands[0] is user.operands[1]) or (
                user.op is Op.POWER and user.operands[1].value == 2
            )
            if is_square or user.op in _SIGN_DISCARDING_OPS or user.type.is_boolean:
                continue
            if user.op in _ROOT_OPS or (user.op is Op.DIVIDE and user.operands[1] is operand):
                return True
            if user not in visited:
                visited.add(user)
                stack.append(user)
    return False
