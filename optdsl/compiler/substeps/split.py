"""Builds the programs of each substep of an update that evaluates the model.

Every substep but the last computes a point, or whether it is needed, and changes no state. Values
pass between substeps in registers, which are reused as soon as possible. The trials of a line
search then have equal programs, which are compiled once.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from optdsl.compiler.substeps.cut import Cut, ProgramCutter
from optdsl.compiler.substeps.sites import EvaluationSite, list_evaluation_sites
from optdsl.ir.labels import REGISTER_PREFIX
from optdsl.ir.nodes import (
    Node,
    Output,
    Program,
    collect_ancestors,
    make_constant,
    make_elementwise,
    substitute_operands,
)
from optdsl.ir.ops import MODEL_EVALUATION_OPS, Op
from optdsl.ir.printer import format_program
from optdsl.ir.types import DType
from optdsl.passes.common_subexpressions import eliminate_common_subexpressions
from optdsl.planner.phases import remove_unused_global_reductions

IS_REACHED_KEY = f"{Op.STATE}:{REGISTER_PREFIX}is-reached"


class ProgramVariant(NamedTuple):
    program: Program
    parameter_dtype: DType
    scalar_dtype: DType


@dataclass(frozen=True, eq=False)
class Substep:
    programs: tuple[Program, ...]
    """One for each variant. Substeps with equal programs have the same objects."""
    site: EvaluationSite | None
    """The evaluation that follows. None for the last substep, which stores the update."""
    is_condition: bool
    """It stores whether each parameter reaches `site`. The next substep computes the point."""
    result_keys: Mapping[Op, str]
    """The input that receives each result of `site` that a later substep reads."""
    live_keys: frozenset[str]
    """The registers that later substeps read."""


@functools.lru_cache(maxsize=64)
def split_programs(variants: tuple[ProgramVariant, ...]) -> Sequence[Substep]:
    """Return the substeps of a model's programs, in order."""
    programs = remove_unused_global_reductions([variant.program for variant in variants])
    programs = list(map(eliminate_common_subexpressions, programs))
    sites = list_evaluation_sites(programs)
    builders = [
        _Builder(v._replace(program=p), sites) for v, p in zip(variants, programs, strict=True)
    ]
    headers: list[tuple[EvaluationSite | None, bool]] = [
        (site, is_condition)
        for site in sites
        for is_condition in ((True, False) if site.is_conditional else (False,))
    ]
    sites_by_label = {label: site for site in sites for label in site.labels}
    last_reads = {
        (sites_by_label[node.label], node.op): index
        for index, cuts in enumerate(zip(*(builder.cuts for builder in builders), strict=True))
        for cut in cuts
        for node in cut.loaded
        if node.op in MODEL_EVALUATION_OPS
    }
    registers = _RegisterFile(last_reads)
    result_labels: dict[tuple[str, Op], str] = {}
    substeps, distinct_programs = [], dict[tuple[str, ...], tuple[Program, ...]]()
    for index, (site, is_condition) in enumerate([*headers, (None, False)]):
        substep_programs = tuple(
            builder.build_program(index, result_labels) for builder in builders
        )
        listings = tuple(map(format_program, substep_programs))
        substep_programs = distinct_programs.setdefault(listings, substep_programs)
        registers.release_registers(index)
        result_keys = {}
        for op in MODEL_EVALUATION_OPS if site and not is_condition else ():
            if site and (site, op) in last_reads:
                label = registers.allocate_register((site, op), str(op))
                result_labels |= {(site_label, op): label for site_label in site.labels}
                result_keys[op] = f"{Op.INPUT}:{label}"
        live_keys = {f"{Op.INPUT}:{label}" for label in registers.labels.values()}
        live_keys.update(key for builder in builders for key in builder.list_live_keys())
        substeps.append(
            Substep(substep_programs, site, is_condition, result_keys, frozenset(live_keys))
        )
    return substeps


class _RegisterFile[T: Hashable]:
    def __init__(self, last_reads: Mapping[T, int]) -> None:
        """`last_reads` has the index of the last substep that reads each value."""
        self._last_reads = last_reads
        self.labels: dict[T, str] = {}

    def release_registers(self, index: int) -> None:
        self.labels = {x: label for x, label in self.labels.items() if self._last_reads[x] > index}

    def allocate_register(self, value: T, kind: str) -> str:
        used_labels = set(self.labels.values())
        labels = (f"{REGISTER_PREFIX}{kind}-{number}" for number in itertools.count())
        self.labels[value] = next(label for label in labels if label not in used_labels)
        return self.labels[value]


class _Builder:
    """Builds the programs of one variant, in the order of the substeps."""

    def __init__(self, variant: ProgramVariant, sites: Sequence[EvaluationSite]) -> None:
        cutter = ProgramCutter(variant.program, variant.parameter_dtype)
        self._variant, self._program, self._type = variant, cutter.program, cutter.parameter_type
        self.cuts = cutter.cut_program(sites)
        last_reads = {node: index for index, cut in enumerate(self.cuts) for node in cut.loaded}
        self._registers = _RegisterFile(last_reads)
        self._vectors: dict[str, Node] = {}
        """The leaf of each scalar register, which is a state that the runtime does not keep."""

    def list_live_keys(self) -> Iterator[str]:
        for node, label in self._registers.labels.items():
            yield f"{Op.INPUT if node.is_tensor else Op.STATE}:{label}"

    def build_program(self, index: int, result_labels: Mapping[tuple[str, Op], str]) -> Program:
        program, cut, is_last = self._program, self.cuts[index], index == len(self.cuts) - 1
        new_nodes = {node: self._load_value(node, result_labels) for node in cut.loaded}
        self._registers.release_registers(index)
        outputs = program.outputs if is_last else tuple(self._list_outputs(cut))
        roots = [*cut.reductions, *(output.value for output in outputs)]
        nodes = dict.fromkeys(collect_ancestors(roots, stop=new_nodes.__contains__))
        # The program's order is that of its global reductions.
        body: dict[Node, None] = {}
        for node in [*(node for node in program.body if node in nodes), *nodes]:
            if node not in new_nodes:
                new_nodes[node] = substitute_operands(node, new_nodes)
            body |= dict.fromkeys(collect_ancestors([new_nodes[node]], stop=body.__contains__))
        targets = {output.target for output in outputs}
        state_nodes = tuple(
            leaf
            for leaf in (*program.state_nodes, *self._vectors.values())
            if leaf in body or leaf in targets or (is_last and leaf in program.state_nodes)
        )
        return replace(
            program,
            body=tuple(body),
            outputs=tuple(replace(output, value=new_nodes[output.value]) for output in outputs),
            names={new_nodes[node]: name for node, name in program.names.items() if node in nodes},
            state_nodes=state_nodes,
            pinned_keys=frozenset(leaf.key for leaf in state_nodes),
        )

    def _get_vector(self, label: str) -> Node:
        leaf = Node(Op.STATE, label=label, storage=self._variant.scalar_dtype)
        return self._vectors.setdefault(label, leaf)

    def _load_value(self, node: Node, result_labels: Mapping[tuple[str, Op], str]) -> Node:
        if node.op in MODEL_EVALUATION_OPS:
            label = result_labels[node.label, node.op]
            return Node(Op.INPUT, type=node.type, label=label, storage=node.storage, span=node.span)
        label, dtype = self._registers.labels[node], self._program.compute_dtype
        if node.is_tensor:
            value = _reshape(Node(Op.INPUT, type=self._type, label=label, storage=dtype), node)
        else:
            value = self._get_vector(label)
        is_boolean = node.type.is_boolean
        return make_elementwise(Op.NOT_EQUAL, value, make_constant(0)) if is_boolean else value

    def _list_outputs(self, cut: Cut) -> Iterator[Output]:
        if cut.point:
            target = Node(Op.RESULT, type=self._type, storage=self._variant.parameter_dtype)
            yield Output(target, cut.point)
        if cut.is_reached:
            target = self._get_vector(IS_REACHED_KEY.partition(":")[2])
            yield Output(target, make_elementwise(Op.NUMBER, cut.is_reached))
        for node, value in cut.carried.items():
            label = self._registers.allocate_register(
                node, "tensor" if node.is_tensor else "scalar"
            )
            if node.is_tensor:
                dtype = self._program.compute_dtype
                target = Node(Op.RESULT, type=self._type, label=label, storage=dtype)
                yield Output(target, _reshape(value, target))
            else:
                yield Output(self._get_vector(label), value)


def _reshape(value: Node, example: Node) -> Node:
    """Return `value` with the shape of `example`. A register has the parameter's shape."""
    if value.shape == example.shape:
        return value
    return Node(Op.RESHAPE, (value,), replace(value.type, shape=example.shape))
