"""The parameters that each rank updates in a step, and the reductions that all ranks join."""

from collections.abc import Mapping, Sequence
from typing import Any

from optdsl.arrays.protocol import Array
from optdsl.compiler import ParameterSpec, PassOptions, plan_model
from optdsl.ir.nodes import STEP_LABEL, Program
from optdsl.ir.ops import REDUCTION_COMBINERS, Op
from optdsl.ir.plan import order_global_reductions
from optdsl.ir.printer import format_program
from optdsl.runtime.distributed.collectives import Communicator
from optdsl.runtime.distributed.global_values import GlobalValueExchange
from optdsl.runtime.distributed.signature import Description, Field, Signature, compute_digest
from optdsl.runtime.executable import ExecutionMode
from optdsl.runtime.parameters import SpecializedParameter
from optdsl.runtime.validation import describe_parameter


class Partition:
    """The assignment of one tree's parameters to ranks. It is the runners' `ProcessGroup`."""

    def __init__(
        self,
        communicator: Communicator,
        specs: Sequence[ParameterSpec],
        parameters: Sequence[SpecializedParameter],
        ranks: Mapping[str, int],
        mode: ExecutionMode,
    ) -> None:
        """`specs` has every leaf. `ranks` has the owner of each of `parameters`, by key."""
        is_evaluation, override = mode.is_evaluation, mode.override
        self._communicator, self.is_evaluation = communicator, is_evaluation
        parameters = sorted(parameters, key=lambda parameter: parameter.key)
        self.indices_by_rank = [
            [parameter.index for parameter in parameters if ranks[parameter.key] == rank]
            for rank in range(communicator.size)
        ]
        self.programs: tuple[Program, ...] = tuple(
            dict.fromkeys(
                parameter.get_program(is_evaluation, override) for parameter in parameters
            )
        )
        self.sites: Mapping[str, Op] = (
            order_global_reductions(plan_model(self.programs, PassOptions())) if parameters else {}
        )
        self.has_results = any(
            output.target.op in (Op.PARAM, Op.RESULT) and not output.target.label
            for program in self.programs
            for output in program.outputs
        )
        """False for a substep that only decides whether an evaluation is needed."""
        self.counter_labels = list_counter_labels(parameters) if mode.stores_update else []
        self.global_values = GlobalValueExchange(
            communicator, parameters if mode.stores_update else (), ranks
        )
        self.scheduled_arguments = sorted(
            {
                (parameter.globs, key, counter_label)
                for parameter in (() if is_evaluation else parameters)
                for key, counter_label in parameter.lowered.step_counters.items()
            }
        )
        digests = {program: compute_digest(format_program(program)) for program in self.programs}
        plan = {}
        for parameter in parameters:
            name, program = (
                describe_parameter(parameter.spec.name),
                parameter.get_program(is_evaluation, override),
            )
            plan[f"the digest of the rule's code for {name}"] = f"{digests[program]:08x}"
            plan[f"the owner of {name}"] = str(ranks[parameter.key])
        self.signature: Signature = {
            Field.PARAMETERS: Description(
                {describe_parameter(spec.name): _describe_spec(spec) for spec in specs}
            ),
            Field.PLAN: Description(plan),
        }
        """Determines the step's collectives and their sizes."""
        self.is_confirmed = False
        """Every rank has passed the checks of the current step."""
        self.totals: dict[str, Any] = {}
        """The results of the current step's global reductions, by site."""
        self._is_lazy = False
        self._pending_sites: list[str] = []

    def begin_step(self, has_lazy_scalars: bool) -> None:
        """Lazy scalars stay in MLX's graph, in float32. Others pass through the host."""
        self._is_lazy = self._communicator.is_traced or has_lazy_scalars
        self._pending_sites, self.totals, self.is_confirmed = list(self.sites), {}, False

    def confirm_step(self, has_failed: Array | None) -> Array:
        communicator = self._communicator
        if not communicator.is_traced:
            communicator.check_ranks_match("a validated update", "the update")
        elif self.scheduled_arguments:
            communicator.share_failure(has_failed, "a schedule's value is invalid on another rank")
        self.is_confirmed = True
        return communicator.has_failed

    def all_reduce(self, site: str | None, local_value: Any) -> Any:
        """First joins, with the identity element, each earlier site that this rank lacks."""
        while self._pending_sites:
            label = self._pending_sites.pop(0)
            op = self.sites[label]
            value = local_value if label == site else REDUCTION_COMBINERS[op][1]
            total = self._communicator.all_reduce(value, op is Op.GLOBAL_SUM, self._is_lazy)
            self.totals[label] = total
            if label == site:
                return total
        return None

    def join_remaining_reductions(self) -> None:
        self.all_reduce(None, None)


def _describe_spec(spec: ParameterSpec) -> str:
    """The other facts, and the storage of the state, show in the rule's code."""
    groups = "".join(f" in group {name}" for name in sorted(spec.predicate_groups))
    has_layer = (spec.layer_index, spec.layer_count) != (0, 1)
    layer = f" in layer {spec.layer_index} of {spec.layer_count}" * has_layer
    return f"{spec.dtype} {spec.shape}{groups}{layer}"


def list_counter_labels(parameters: Sequence[SpecializedParameter]) -> list[str]:
    """Return the counters that schedules follow, except `step`, which every rank knows."""
    labels = {label for p in parameters for label in p.lowered.step_counters.values()}
    return sorted(labels - {STEP_LABEL})
