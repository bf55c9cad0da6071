"""The workloads and the cases of the compiled benchmark, for a CPU and for a GPU."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise, product

from benchmarks import jobs
from benchmarks.jobs import DTYPES, Job
from optdsl.experiments.timing.task import Baseline, CallMode
from optdsl.experiments.timing.workloads import WORKLOADS

SECTIONS = (
    "update",
    "large",
    "allocator-memory",
    "process-memory",
    "scaling",
    "first-step",
    "untuned",
    "training",
    "training-memory",
    "drop-in",
    "quantized",
)
QUANTIZED_DTYPES = ("int8", "int4")
STATE_DTYPES = ("float32", "bfloat16", *QUANTIZED_DTYPES)
RULES = tuple(jobs.list_mlx_rules())
# These have no state of a parameter's shape, so `state_dtype` does not change them.
_RULES_WITHOUT_FULL_STATE = ("sgd", "adafactor")
DROP_IN_ARGUMENTS = {
    "SGD": {},
    "SGD(momentum=0.9)": {"momentum": 0.9},
    **{name: {} for name in ("RMSprop", "Adagrad", "AdaDelta", "Adam", "AdamW", "Adamax")},
    **{name: {} for name in ("Lion", "Adafactor", "Muon")},
}
"""The keyword arguments of each case of the section `drop-in`."""
_CPU_SECTIONS = ("process-memory", "quantized")
_MAIN_RULES = ("adamw", "sgd", "lion", "adafactor")
_UNTUNED_WORKLOADS = ("smollm2-lora", "convnet")
_TRAINING_WORKLOADS = ("wide-mlp", "deep-mlp")


def _build_smollm2_adapters() -> dict:
    """Rank-8 adapters on every projection of the last 16 layers, as mlx-lm adds by default."""
    hidden, key_value, intermediate = 576, 192, 1536
    projections = {
        "q_proj": (hidden, hidden),
        "k_proj": (hidden, key_value),
        "v_proj": (hidden, key_value),
        "o_proj": (hidden, hidden),
        "gate_proj": (hidden, intermediate),
        "up_proj": (hidden, intermediate),
        "down_proj": (intermediate, hidden),
    }
    layer = {
        name: {"lora_a": (input_size, 8), "lora_b": (8, output_size)}
        for name, (input_size, output_size) in projections.items()
    }
    return {"layers": [layer] * 16}


def _build_convnet() -> dict:
    channels = (3, 17, 35, 35, 71, 71, 143, 143)
    layers = [
        {"weight": (output_size, 3, 3, input_size), "scale": (output_size,), "bias": (output_size,)}
        for input_size, output_size in pairwise(channels)
    ]
    return {"layers": layers, "head": {"weight": (37, 143), "bias": (37,)}}


def _build_mlp(width: int, depth: int) -> dict:
    return {"layers": [{"weight": (width, width), "bias": (width,)}] * depth}


LAYOUTS = {
    **jobs.LAYOUTS,
    "large": {"layers": [{"weight": (4096, 11008)}] * 4},
    "smollm2-lora": _build_smollm2_adapters(),
    "convnet": _build_convnet(),
    "wide-mlp": _build_mlp(512, 24),
    "deep-mlp": _build_mlp(96, 128),
}


def get_state_dtype(rule: str) -> str:
    match = re.search(r"state_dtype='(\w+)'", rule)
    return match[1] if match else "float32"


def _build_job(
    section: str,
    rule: str,
    workload: str,
    dtype: str = "float32",
    clip: bool = False,
    state_dtype: str = "float32",
) -> Job:
    if state_dtype != "float32":
        prefix = f"{rule[:-1]}, " if "(" in rule else f"{rule}("
        rule = f"{prefix}state_dtype='{state_dtype}')"
    return Job(rule, workload, dtype, clip, (CallMode.COMPILE,), (Baseline.MLX,), section=section)


def _build_jobs(
    section: str,
    rules: Iterable[str],
    workloads: Iterable[str],
    clips: Iterable[bool] = (False, True),
    state_dtypes: Iterable[str] = ("float32", "int8"),
) -> Iterator[Job]:
    combinations = product(workloads, DTYPES, rules, clips, state_dtypes)
    for workload, dtype, rule, clip, state_dtype in combinations:
        is_redundant = state_dtype != "float32" and rule in _RULES_WITHOUT_FULL_STATE
        if not is_redundant and (state_dtype != "bfloat16" or dtype == "bfloat16"):
            yield _build_job(section, rule, workload, dtype, clip, state_dtype)


def _build_shared_jobs() -> Iterator[Job]:
    for section, workload in product(("training", "training-memory"), _TRAINING_WORKLOADS):
        yield _build_job(section, "adamw", workload)
    yield from (_build_job(section, "adamw", "10000") for section in ("scaling", "first-step"))


def _build_drop_in_jobs() -> Iterator[Job]:
    for workload, dtype, rule in product(WORKLOADS, DTYPES, DROP_IN_ARGUMENTS):
        job = _build_job("drop-in", rule, workload, dtype)
        # On `gpt`, one step of MLX's takes up to a second in bfloat16, and 30 seconds for Muon.
        is_slow = job.name == "Muon" or (dtype == "bfloat16" and job.name != "SGD")
        if workload != "gpt" or not is_slow:
            yield job


def _build_cpu_jobs() -> Iterator[Job]:
    for job in _build_jobs("update", RULES, WORKLOADS):
        # One step of MLX's Muon on `gpt` takes over 30 seconds on a CPU.
        if (job.name, job.workload) != ("muon", "gpt"):
            yield job
    for job in _build_jobs("allocator-memory", RULES, WORKLOADS):
        if (job.name, job.workload, job.clip) != ("muon", "gpt", True):
            yield job
    yield from _build_jobs("update", ["adamw", "lion"], WORKLOADS, [False], ["int4"])
    yield from _build_jobs("allocator-memory", ["adamw"], WORKLOADS, [False], ["int4"])
    yield from _build_jobs("quantized", ["adamw"], ["gpt"], [False], QUANTIZED_DTYPES)
    yield from _build_jobs("process-memory", ["adamw"], ["gpt"], [False])
    yield _build_job("process-memory", "adamw", "gpt", clip=True)
    yield from (_build_job("process-memory", rule, "gpt") for rule in ("sgd", "adafactor", "muon"))
    yield from _build_jobs("untuned", _MAIN_RULES, _UNTUNED_WORKLOADS, [False])
    yield from _build_jobs("untuned", ["adamw"], _UNTUNED_WORKLOADS, [True])
    yield from _build_shared_jobs()
    yield from _build_drop_in_jobs()


def _build_gpu_jobs(exhaustive: bool) -> Iterator[Job]:
    """Both sides compile kernels for each case, so the default is a subset, targets first."""
    equal_state = ("float32", "bfloat16")
    yield from _build_jobs("update", ["adamw"], ["lora"], state_dtypes=STATE_DTYPES)
    yield from _build_jobs("large", ["adamw"], ["large"], state_dtypes=STATE_DTYPES)
    yield from _build_jobs("update", _MAIN_RULES, ["lora"], state_dtypes=["float32"])
    yield from _build_jobs("large", _MAIN_RULES, ["large"], [False], equal_state)
    yield from _build_jobs("allocator-memory", ["adamw"], ["large"], [False])
    yield from _build_jobs("update", ["adamw"], ["gpt", "mlp"], [False], STATE_DTYPES)
    yield from _build_jobs("untuned", ["adamw"], _UNTUNED_WORKLOADS, [False], ["float32"])
    yield from _build_jobs("update", RULES, ["lora"], [False], ["float32"])
    yield from (job for job in _build_shared_jobs() if job.workload in _TRAINING_WORKLOADS)
    if exhaustive:
        elementwise_rules = [rule for rule in RULES if not rule.startswith("muon")]
        yield from _build_jobs("large", elementwise_rules, ["large"], state_dtypes=STATE_DTYPES)
        yield from _build_jobs("update", RULES, WORKLOADS, state_dtypes=STATE_DTYPES)
        yield from (job for job in _build_cpu_jobs() if job.section not in _CPU_SECTIONS)


def list_jobs(on_gpu: bool, exhaustive: bool = False) -> list[Job]:
    return list(dict.fromkeys(_build_gpu_jobs(exhaustive) if on_gpu else _build_cpu_jobs()))


def is_quick(job: Job) -> bool:
    """Whether `job` belongs to `--quick`: AdamW's main variants, and float32 SGD and Adafactor."""
    if job.workload not in ("lora", "large"):
        return False
    if job.name == "adamw" and not job.clip:
        return job.dtype == "bfloat16" or job.rule == "adamw"
    is_plain = job.rule == "adamw" or (job.rule in ("sgd", "adafactor") and not job.clip)
    return is_plain and job.dtype == "float32"
