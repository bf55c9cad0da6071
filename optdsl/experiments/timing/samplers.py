"""Turns a library's random-number functions into a candidate that initializes a workload."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from optdsl.api.initializer import Initializer
from optdsl.arrays.lookup import load_adapter
from optdsl.experiments.timing import mlx_workloads
from optdsl.experiments.timing.distributions import find_distribution
from optdsl.experiments.timing.harness import Candidate, SkipCandidate
from optdsl.experiments.timing.workloads import Shape

type Samplers = Mapping[str, Callable[..., Any]]
"""For each `Distribution.kind`, a function of a shape or a tensor, and of the `arguments`."""


def bind_samplers(
    samplers: Samplers, initializer: Initializer, shapes: Sequence[Shape], targets: Sequence[Any]
) -> Callable[[], list[Any]]:
    """A function that calls, for each of `targets`, the sampler equivalent to `initializer`."""
    calls = []
    for shape, target in zip(shapes, targets, strict=True):
        distribution = find_distribution(initializer, shape)
        if not distribution or distribution.kind not in samplers:
            raise SkipCandidate("it has no initializer that does the same work")
        calls.append(partial(samplers[distribution.kind], target, *distribution.arguments))
    return lambda: [call() for call in calls]


def build_sampling_candidate(
    sample_arrays: Callable[[], list[Any]], library: Literal["mlx", "numpy"]
) -> Candidate:
    """A candidate that frees its previous arrays, and then samples and evaluates new ones."""
    adapter, results = load_adapter(library), list[Any]()

    def run_step(_: int) -> None:
        results.clear()
        results.extend(sample_arrays())
        adapter.evaluate_arrays(results)

    if library == "mlx":
        return Candidate(run_step, lambda: results, mlx_workloads.export_array)
    return Candidate(run_step, lambda: results)
