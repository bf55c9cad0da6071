"""The interface between the runtime and the backends."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol, runtime_checkable

from optdsl.arrays.protocol import Array, ArrayLibrary, Device, TraceKind
from optdsl.ir.nodes import Node, Program
from optdsl.ir.ops import Op
from optdsl.ir.plan import Plan, Stage
from optdsl.ir.preconditions import Preconditions
from optdsl.ir.storage_format import StorageFormat
from optdsl.ir.types import DType
from optdsl.passes.pipeline import PassOptions


@dataclass(frozen=True, eq=False)
class ParameterGroup:
    """The parameters that share a plan and its argument values, smallest first.

    Each parameter is one row: it has one item in each tuple from `names` to `state_locations`.
    A leaf key is the `Node.key` of one of the program's leaves, such as `grad` or `state:m`.
    """

    plan: Plan
    globs: tuple[str, ...]
    """The globs of `param_groups` that select the argument values."""
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    slots: tuple[int, ...]
    """Indices in the vectors that hold counters and scalar states."""
    random_keys: tuple[tuple[int, int], ...]
    indices: tuple[int, ...]
    """Indices among the leaves of the step, which are in the model's order."""
    state_locations: tuple[tuple[str, str], ...]
    """The two keys that lead from the root of the state tree to the tensor states."""
    packs: tuple[tuple[int, ...], ...] = ()
    """The rows whose tensor states share arrays, in storage order.

    For each state, a pack has one array: the rows' flattened states, or their quantized blocks,
    concatenated along axis 0. `Operands.tensors` holds that array at each of the pack's rows.
    """
    layer_values: tuple[Mapping[str, float], ...] = ()
    """For each row, the values of the `Op.LAYER` leaves by key. Empty if the plan has none."""

    @property
    def row_count(self) -> int:
        return len(self.names)

    @cached_property
    def result_node(self) -> Node | None:
        """The leaf that receives the new parameter, or the result of a transform or initializer."""
        targets = (output.target for output in self.plan.program.outputs)
        return next((x for x in targets if x.op in (Op.PARAM, Op.RESULT) and not x.label), None)

    @cached_property
    def write_only_nodes(self) -> list[Node]:
        """The tensors that a step creates. Those with a label are registers of a later substep."""
        targets = (output.target for output in self.plan.program.outputs)
        return [node for node in targets if node.op is Op.RESULT and node.is_tensor]

    @cached_property
    def output_keys(self) -> list[str]:
        """The leaf keys of the tensors that a step writes."""
        return [out.target.key for out in self.plan.program.outputs if out.target.is_tensor]

    @cached_property
    def written_state_labels(self) -> dict[str, str]:
        """The label of each tensor state that a step writes, by leaf key."""
        states = (node for node in self._tensor_nodes if node.op is Op.STATE)
        return {node.key: node.label for node in states if node.key in self.output_keys}

    @cached_property
    def quantized_labels(self) -> list[str]:
        return [n.label for n in self._tensor_nodes if isinstance(n.storage, StorageFormat)]

    @cached_property
    def vector_labels(self) -> dict[str, str]:
        """The label of each counter and scalar state, by leaf key."""
        return {n.key: n.label for n in self.plan.program.state_nodes if not n.is_tensor}

    @cached_property
    def _tensor_nodes(self) -> list[Node]:
        """One leaf for each tensor that exists before the step and that it reads or writes."""
        program = self.plan.program
        nodes = program.get_leaves(Op.PARAM, Op.GRAD, Op.INPUT, Op.STATE)
        nodes += [output.target for output in program.outputs if output.target.op is not Op.RESULT]
        return list({node.key: node for node in nodes if node.is_tensor}.values())

    def get_view_shapes(self) -> list[tuple[int, ...]]:
        """Return each row's shape as the program sees it, which may be flattened."""
        return [self.plan.program.get_view_shape(shape) for shape in self.shapes]

    def list_static_keys(self) -> list[tuple[tuple[int, ...], tuple[tuple[str, float], ...]]]:
        """Return each row's view shape and layer values, which determine its static scalars."""
        layers = [tuple(values.items()) for values in self.layer_values] or [()] * self.row_count
        return list(zip(self.get_view_shapes(), layers, strict=True))

    def get_state_entries(self, state_tree: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Return each row's tensor states by label. The rows of a pack share one dict."""
        return [state_tree[section][key] for section, key in self.state_locations]

    def gather_tensors[T](
        self, leaves: Mapping[str, Sequence[T]], state_tree: Mapping[str, Any]
    ) -> dict[str, list[T]]:
        """Return each row's operands by leaf key. `leaves` has those that are not states."""
        tensors, entries = {}, list[dict[str, T]]()
        for node in self._tensor_nodes:
            if node.op is Op.STATE:
                entries = entries or self.get_state_entries(state_tree)
                tensors[node.key] = [entry[node.label] for entry in entries]
            else:
                tensors[node.key] = list(map(leaves[node.key].__getitem__, self.indices))
        return tensors

    def scatter_tensors(
        self,
        tensors: Mapping[str, list[Array]],
        results: list[Array],
        state_tree: Mapping[str, Any],
    ) -> None:
        """Store a step's outputs in `results`, by leaf index, and in the state tree."""
        if self.result_node:
            for index, array in zip(self.indices, tensors[self.result_node.key], strict=True):
                results[index] = array
        entries = self.get_state_entries(state_tree) if self.written_state_labels else []
        for key, label in self.written_state_labels.items():
            for entry, array in zip(entries, tensors[key], strict=True):
                entry[label] = array

    def select_rows(
        self, rows: Sequence[int], packs: Sequence[tuple[int, ...]] = ()
    ) -> ParameterGroup:
        """Return a group of these `rows`. `packs` refers to the rows of the result."""

        def select_items[T](column: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(column[row] for row in rows)

        return ParameterGroup(
            self.plan,
            self.globs,
            select_items(self.names),
            select_items(self.shapes),
            select_items(self.slots),
            select_items(self.random_keys),
            select_items(self.indices),
            select_items(self.state_locations),
            tuple(packs),
            self.layer_values and select_items(self.layer_values),
        )


class ProcessGroup(Protocol):
    """The other ranks that update parts of the same model."""

    programs: tuple[Program, ...]
    """The programs of the whole model, which are planned together."""
    sites: Mapping[str, Op]
    """The model's global reductions by label, in the order in which they must be combined."""

    def confirm_step(self, has_failed: Array | None) -> Array:
        """Wait for every rank's checks of the step, before anything is written.

        An eager step raises if any has failed. A trace passes and gets that as a Boolean scalar.
        """

    def all_reduce(self, site: str, local_value: Any) -> Any:
        """Return the reduction `site` over all ranks, given this rank's partial result."""


@dataclass
class Operands:
    """The arrays of one update, by leaf key. A runner replaces them by its results."""

    tensors: list[dict[str, list[Array]]]
    """For each group, an array for each row."""
    scalars: dict[str, Array]
    """Counters and scalar states, as vectors indexed by slot."""
    step_inputs: list[dict[str, Any]]
    """For each group, its scheduled arguments and the scalar inputs."""
    constants: Sequence[Array]
    """The result of `Runner.precompute_constants`."""
    is_traced: bool
    """The arrays are placeholders, whose values cannot be read."""
    process_group: ProcessGroup | None = None
    is_donated: bool = False
    """The caller drops its references to the old parameters or the old state."""
    evaluate_results: Callable[[Operands], bool] | None = None
    """Set by a runner that computes its eager results only once the old arrays are dropped. If it
    returns False, the results are new objects, and must be stored again."""
    has_foreign_arrays: bool = False
    """Set by a runner whose results are not all arrays of the library that it was given."""


class Runner(Protocol):
    """Updates fixed groups of parameters. Everything is built before it is first run."""

    def precompute_constants(self, arguments: Sequence[Mapping[str, float]]) -> list[Array]:
        """Return the values that depend only on each group's unscheduled `arguments`."""

    def run_update(self, operands: Operands) -> None: ...


class BackendRunner(Runner, Protocol):
    def count_launches(self, group_index: int, stage: Stage) -> Mapping[str, int | None]:
        """Return the backends that run a stage, with their launch counts where known."""


@runtime_checkable
class ReseedableRunner(Protocol):
    """A runner that an initializer can reuse with other random keys."""

    def set_random_keys(self, keys: Sequence[Sequence[tuple[int, int]]]) -> None:
        """Replace the `random_keys` of each group."""


type OperandPath = tuple[Any, ...]
"""The index of a tree in `RecordedTrees.trees`, then the keys that lead into it."""


@dataclass(frozen=True)
class RecordedTrees:
    """The trees of one eager step, and the path of each of its operands."""

    trees: Sequence[Any]
    complete_trees: Sequence[int]
    """The trees in which an additional leaf would have to take part in the step."""
    tensors: Sequence[Mapping[str, list[OperandPath]]]
    scalars: Mapping[str, OperandPath]
    checked_paths: Sequence[OperandPath]
    """Arrays that must keep their shape and dtype, even if no kernel reads them."""


class RecordedStep(Protocol):
    """Repeats a step on later trees that have the recorded structure."""

    @property
    def is_atomic(self) -> bool:
        """Whether no bytecode, and so no signal handler, runs between a write and `commit`."""

    def find_arrays(self, trees: list[Any], evaluate: Callable[[list[Array]], None]) -> list[Array]:
        """Return the operands, or an empty list if the trees differ. Lazy ones are evaluated."""

    def try_run_step(
        self,
        arrays: list[Array],
        constants: Sequence[Array],
        step_inputs: Sequence[Mapping[str, Any]],
        commit: Callable[[], object],
    ) -> bool:
        """Update `arrays` and call `commit`, or return False and change nothing."""


@runtime_checkable
class FastPathRunner(Protocol):
    def record_step(self, recorded: RecordedTrees) -> RecordedStep:
        """Raises `UnavailableError` for trees that only Python can walk."""


@dataclass(frozen=True)
class Backend:
    """The capabilities of a backend, and its entry points."""

    name: str
    target: str
    """The language of `emit_source`."""
    devices: tuple[Device, ...]
    """Where `auto` chooses it."""
    array_libraries: tuple[ArrayLibrary, ...]
    """The libraries whose arrays it takes and returns. Others are converted to the first."""
    trace_kinds: tuple[TraceKind, ...]
    """The MLX transformations inside which it can run."""
    scalar_dtype: DType
    """The precision of arithmetic on the step and on reductions."""
    emit_source: Callable[[Plan, Preconditions], str]
    """Returns the source that the runner runs. It needs neither MLX nor a compiler."""
    create_runner: Callable[[Sequence[ParameterGroup], ArrayLibrary, TraceKind], BackendRunner]
    """Raises `UnavailableError` if the backend cannot run here."""
    writes_in_place: bool = False
    """Whether its kernels store a new value at the address of the old one."""
    has_fused_kernels: bool = False
    """Whether it runs a plan's kernels, rather than one array operation for each node."""
    pack_size: int = 0
    """The maximum number of rows in one of `ParameterGroup.packs`, or 0 if it takes no packs."""

    def create_pass_options(self, is_stochastic: bool, is_out_of_place: bool) -> PassOptions:
        return PassOptions(
            float32_scalars=self.scalar_dtype is DType.FLOAT32,
            mlx_products=self.array_libraries[0] != "numpy",
            fused_kernels=self.has_fused_kernels,
            stochastic_rounding=is_stochastic,
            out_of_place=is_out_of_place and self.writes_in_place,
        )


class Codec(NamedTuple):
    """A `StorageFormat`'s functions on the arrays of one library."""

    encode: Callable[[Array], Array]
    decode: Callable[[Array, tuple[int, ...]], Array]


type ScalarFunction = Callable[[Any, Mapping[str, Any]], Any]
"""Takes the step and the values of scheduled arguments, by label."""
