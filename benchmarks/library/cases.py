"""The workloads and the jobs of the library benchmark."""

import functools
from collections.abc import Iterator
from itertools import product

from benchmarks.jobs import Job
from benchmarks.library import peer_declarations
from optdsl.experiments.timing.task import CallMode, UpdateTask
from optdsl.experiments.timing.workloads import WORKLOADS, Workload
from optdsl.ir.ops import RESULT_COUNT, SAMPLE_OPS, Op
from optdsl.ir.types import DType

SECTIONS = ("muon", "memory", "preconditioned", "stream", "rules", "gpu")
LAYOUTS = {
    **WORKLOADS,
    # The cost of a preconditioner is the same for each layer, and takes minutes for a whole model.
    "lora-4": {"layers": WORKLOADS["lora"]["layers"][:4]},
    "gpt-block": WORKLOADS["gpt"]["blocks"][0],
    "mlp-1024": {"layers": [{"weight": (1024, 1024), "bias": (1024,)}] * 4},
}
PERIOD = 10
"""The number of steps between two refreshes of a preconditioner."""
_MUON_CALLS = ("muon", "normuon(role='hidden')")
_PRECONDITIONED_CALLS = (
    f"shampoo(precondition_frequency={PERIOD}, max_precond_dim=10000)",
    f"scalableshampoo(preconditioning_compute_steps={PERIOD}, start_preconditioning_step=1)",
    f"soap(precondition_frequency={PERIOD}, rotate_momentum=true)",
    f"kron(pre_conditioner_update_probability={1 / PERIOD})",
)
_GPU_CALLS = ("muon(weight_decay=0, ns_dtype='float16')",)
_STREAMED_RULES = ("sgld", "sm3")
_MATRIX_OPS = frozenset({Op.MATMUL, Op.SOLVE_LOWER, Op.SOLVE_UPPER, Op.CHOLESKY, *RESULT_COUNT})


def list_candidate_jobs() -> list[Job]:
    """A superset of the jobs. `is_applicable` selects among them, which requires lowering."""
    rules = peer_declarations.list_declared_rules()
    sections = {
        "muon": (_MUON_CALLS, ("lora", "gpt")),
        "memory": (_MUON_CALLS, ("gpt",)),
        "preconditioned": (_PRECONDITIONED_CALLS, ("lora-4", "gpt-block")),
        "stream": ((*_STREAMED_RULES, *rules), ("gpt",)),
        "rules": (rules, ("lora", "mlp-1024")),
        "gpu": (_GPU_CALLS, ("lora", "gpt")),
    }

    def generate_jobs() -> Iterator[Job]:
        for section, (calls, workloads) in sections.items():
            for call, workload in product(dict.fromkeys(calls), workloads):
                yield Job(call, workload, call_modes=(CallMode.COMPILE,), section=section)

    return list(generate_jobs())


@functools.cache
def _uses_any_op(rule: str, ops: frozenset[Op]) -> bool:
    optimizer = peer_declarations.build_optimizer(peer_declarations.list_cases(rule)[0])
    workload = Workload("lora-4", LAYOUTS["lora-4"], DType.FLOAT32)
    return UpdateTask(optimizer, workload).uses_any_op(ops)


def is_applicable(job: Job) -> bool:
    """`rules` has the rules without matrix work, and `stream` those of them that are random."""
    if job.section not in ("rules", "stream") or job.name in _STREAMED_RULES:
        return True
    # `jax.jit` takes up to a minute to compile an update of 224 tensors.
    reference = str(peer_declarations.list_cases(job.name)[0].reference)
    if (job.workload, reference) == ("lora", "optax"):
        return False
    if job.section == "stream" and not _uses_any_op(job.name, frozenset(SAMPLE_OPS)):
        return False
    return not _uses_any_op(job.name, _MATRIX_OPS)
