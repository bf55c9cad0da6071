"""The jobs of `benchmarks.matrix`, grouped in sections. Sections that have targets run first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from optdsl import std
from optdsl.cli.rule_call import parse_rule_call
from optdsl.compiler import list_optimizer_arguments
from optdsl.experiments.timing import initializers
from optdsl.experiments.timing.benchmark_case import TimedRule, uses_linear_algebra
from optdsl.experiments.timing.optimizer_mappings import MLX_OPTIMIZERS, TORCH_OPTIMIZERS
from optdsl.experiments.timing.task import DEFAULT_BASELINES, Baseline, CallMode
from optdsl.experiments.timing.workloads import WORKLOADS

# Section names are keys of the results files.
TARGET_SECTIONS = ("random", "first", "start", "memory", "scaling", "peers", "stream", "compilers")
OTHER_SECTIONS = ("parameters", "library", "initializers", "ways")
SECTIONS = (*TARGET_SECTIONS, *OTHER_SECTIONS, "slow")
"""`slow` has steps of many seconds each, and runs only when it is named."""

DTYPES = ("float32", "bfloat16")
TENSOR_COUNTS = (100, 1000, 10000)
LAYOUTS = {
    **WORKLOADS,
    "16M": {"weight": (4096, 4096)},
    "conv": {"layers": [{"weight": (256, 3, 3, 256)} for _ in range(8)]},
    **{
        str(count): {"layers": [{"weight": (16, 16)} for _ in range(count)]}
        for count in TENSOR_COUNTS
    },
}
OPERATIONS = "lerp clamp clip_grad_norm copy_from share initialize copied copy_to filter"
MATRICES_ONLY = ("sparse",)
"""Rules that accept vectors, whereas their baselines do not."""
_EAGER_MLX_CALL_MODES = (CallMode.UPDATE, CallMode.APPLY)
OPTIMIZER_CALL_MODES = (*_EAGER_MLX_CALL_MODES, CallMode.NUMPY)
"""`benchmarks.compiled` measures optimizers inside `mx.compile`."""
OPTIMIZER_NAMES = """
    accumulate adabelief adadelta adafactor adagrad adam adamax adamp adamw adan ademamix adopt
    asgd cautious_adamw clipped dadapt_adam diffgrad dog dowg ema fromage lamb laprop lars lion
    lookahead madgrad mars momo mps_adam mps_rmsprop mps_sgd muon muon_adamw nadam novograd polyak
    prodigy qhadam radam rmsprop rprop schedule_free_adamw schedule_free_sgd sgd sgld shampoo
    sign_sgd signum skip_nonfinite sm3 soap sophia stable_adamw yogi
"""
"""`benchmarks.library` times the other optimizers, in fewer call modes."""
# Arguments that a rule requires, or that let a baseline match it. Other rules use their defaults.
_RULE_CALLS = {
    "sgd": ["sgd", "sgd(momentum=0.9)"],
    "adamax": ["adamax", "adamax(bias_correction=false)"],
    "muon": ["muon(weight_decay=0)"],
    "muon_adamw": ["muon_adamw(embeddings='tokens*')"],
    "constant": ["constant(0.5)"],
    "sparse": ["sparse(0.1)"],
}


@dataclass(frozen=True)
class Job:
    """One run of the harness, which produces one record of a results file."""

    rule: str
    """A rule call in command-line syntax, or the name of a `Parameters` operation."""
    workload: str
    dtype: str = "float32"
    clip: bool = False
    call_modes: tuple[str, ...] = OPTIMIZER_CALL_MODES
    baselines: tuple[str, ...] = DEFAULT_BASELINES
    seconds: float = 0.1
    section: str = ""

    @property
    def name(self) -> str:
        return _get_rule_name(self.rule)


def build_rule(rule_call: str) -> TimedRule:
    return parse_rule_call(rule_call, None).build_instance()


def _get_rule_name(rule_call: str) -> str:
    return rule_call.partition("(")[0]


def _list_rule_calls(kind: str) -> Iterator[str]:
    names = OPTIMIZER_NAMES.split() if kind == "optimizer" else std
    for name in sorted(name for name in names if std[name].kind == kind):
        is_wrapper = list_optimizer_arguments(std[name].definition)
        yield from [f"{name}(adamw())"] if is_wrapper else _RULE_CALLS.get(name, [name])


def _has_mlx_baseline(rule_call: str) -> bool:
    """MLX has only the Adamax variant without bias correction."""
    return _get_rule_name(rule_call) in MLX_OPTIMIZERS and rule_call != "adamax"


def _has_torch_baseline(rule_call: str) -> bool:
    """PyTorch has only the Adamax variant with bias correction."""
    return _get_rule_name(rule_call) in TORCH_OPTIMIZERS and "bias_correction" not in rule_call


def list_mlx_rules() -> list[str]:
    """The optimizer calls that MLX has an equivalent for."""
    return list(filter(_has_mlx_baseline, _list_rule_calls("optimizer")))


def list_torch_rules() -> list[str]:
    """The optimizer calls that PyTorch has an equivalent for."""
    return list(filter(_has_torch_baseline, _list_rule_calls("optimizer")))


def _split_job(job: Job, has_linear_algebra: bool) -> Iterator[Job]:
    """Assign sections, so that call modes with a target share one run with their baselines."""
    has_mlx, has_torch = _has_mlx_baseline(job.rule), _has_torch_baseline(job.rule)
    is_gpt = job.workload == "gpt"
    if has_linear_algebra and job.workload != "mlp":
        yield from _split_linear_algebra_job(job, "peers" if has_torch else "library")
    elif has_mlx or (has_torch and not is_gpt):
        included = {Baseline.MLX: has_mlx, Baseline.TORCH: has_torch, Baseline.STREAM: is_gpt}
        yield replace(job, section="peers", baselines=tuple(filter(included.get, included)))
    elif is_gpt:
        yield replace(
            job,
            section="peers" if has_torch else "stream",
            call_modes=(CallMode.NUMPY, CallMode.UPDATE),
            baselines=(Baseline.STREAM, Baseline.TORCH),
        )
        yield replace(job, section="ways", call_modes=(CallMode.APPLY,), baselines=())
    else:
        yield replace(job, section="library", baselines=())


def _split_linear_algebra_job(job: Job, section: str) -> Iterator[Job]:
    """MLX's Linux wheel is slow at matrix products, and any library at 224 decompositions."""
    if job.workload == "gpt":
        numpy_section = "slow" if job.name == "soap" else section
        yield replace(job, section=numpy_section, call_modes=(CallMode.NUMPY,))
        yield replace(job, section="slow", call_modes=_EAGER_MLX_CALL_MODES)
    else:
        yield replace(job, section="slow" if job.name in ("shampoo", "soap") else section)


def _list_optimizer_jobs() -> Iterator[Job]:
    rules = list(_list_rule_calls("optimizer"))
    has_linear_algebra = {rule: uses_linear_algebra(build_rule(rule)) for rule in rules}
    for workload, dtype, rule in product(WORKLOADS, DTYPES, rules):
        # A round must be long enough to include the steps on which a wrapper does extra work.
        seconds = 0.4 if workload == "gpt" and "(adamw" in rule else Job.seconds
        has_baseline = _has_mlx_baseline(rule) or _has_torch_baseline(rule)
        for clip in (False, True) if has_baseline else (False,):
            job = Job(rule, workload, dtype, clip, seconds=seconds)
            yield from _split_job(job, has_linear_algebra[rule])
    compilers = (Baseline.TORCH_COMPILE, Baseline.OPTAX)
    for clip, rule in product((False, True), filter(_has_torch_baseline, rules)):
        section = "slow" if has_linear_algebra[rule] else "compilers"
        yield Job(rule, "gpt", "float32", clip, (CallMode.NUMPY,), compilers, 0.5, section)


def _list_initializer_jobs() -> Iterator[Job]:
    call_modes = initializers.CALL_MODES
    for rule, dtype in product(("random_normal", "random_uniform", "truncated_normal"), DTYPES):
        yield Job(rule, "16M", dtype, call_modes=call_modes, seconds=0.2, section="random")
    rules = _list_rule_calls("initializer")
    for workload, dtype, rule in product([*WORKLOADS, "conv"], DTYPES, rules):
        if (workload == "conv") != (rule == "dirac"):
            continue
        if workload != "gpt":
            baselines = DEFAULT_BASELINES
        elif rule.startswith(MATRICES_ONLY):
            # Each baseline call takes seconds, so only the other workloads have a comparison.
            baselines = ()
        else:
            # MLX's generator takes seconds for each case on `gpt`, and is far from the fastest.
            baselines = (Baseline.TORCH, Baseline.NUMPY)
        yield Job(rule, workload, dtype, False, call_modes, baselines, 0.05, "initializers")


def _list_overhead_jobs() -> Iterator[Job]:
    call_modes = (CallMode.NUMPY, CallMode.UPDATE)
    yield Job("adamw", "gpt", call_modes=call_modes, section="first")
    yield Job("adamw", "small", call_modes=call_modes, section="start")
    for rule in ("sgd", "adamw", "lamb", "adafactor", "prodigy", "muon"):
        yield Job(rule, "gpt", call_modes=call_modes, section="memory")
    yield Job("adamw", "gpt", clip=True, call_modes=call_modes, section="memory")
    yield Job("adamw", "gpt", "bfloat16", call_modes=call_modes, section="memory")
    scaling_modes = (*call_modes, CallMode.APPLY)
    for count, clip in product(TENSOR_COUNTS, (False, True)):
        yield Job("adamw", str(count), "float32", clip, scaling_modes, (), 0.25, "scaling")


def _list_operation_jobs() -> Iterator[Job]:
    call_modes = (*initializers.CALL_MODES, CallMode.COMPILE)
    for workload, dtype, name in product(WORKLOADS, DTYPES, OPERATIONS.split()):
        yield Job(name, workload, dtype, call_modes=call_modes, seconds=0.05, section="parameters")


def list_jobs() -> list[Job]:
    jobs = [
        *_list_optimizer_jobs(),
        *_list_initializer_jobs(),
        *_list_overhead_jobs(),
        *_list_operation_jobs(),
    ]
    return sorted(jobs, key=lambda job: SECTIONS.index(job.section))
