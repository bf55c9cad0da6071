"""`optdsl.race` and `optdsl.tune`."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from optdsl.api.optimizer import Optimizer
from optdsl.api.rules import Rule
from optdsl.diagnostics.errors import Error
from optdsl.experiments.problems.base import Problem
from optdsl.experiments.problems.loading import load_problem
from optdsl.experiments.progress import show_progress
from optdsl.experiments.protocol import validate_count
from optdsl.experiments.report import Report
from optdsl.experiments.search.arguments import normalize_dotted_name
from optdsl.experiments.search.calls import format_call
from optdsl.experiments.search.race import SEARCH_SEED_COUNT, Sweep, build_log_sweep, race_entries
from optdsl.experiments.search.trials import Entry, RangeRequest, instantiate_with_placeholders
from optdsl.experiments.search.tuning import DEFAULT_STORAGE, DEFAULT_TRIAL_COUNT, tune_entries

type Optimizers = Optimizer | Rule | Iterable[Optimizer | Rule] | Mapping[str, Optimizer | Rule]


def race(
    optimizers: Optimizers,
    problem: Any = "rosenbrock",
    *,
    steps: int | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    seeds: int | None = None,
    seed: int = 0,
) -> Report:
    """Run copies of `optimizers` on `problem`, and rank them by their loss.

    With `sweep={"lr": (low, high)}` or `(low, high, count)`, each is ranked at its best value.
    """
    parsed_sweep = None if sweep is None else _parse_sweep(sweep)
    entries = _build_entries(optimizers, [parsed_sweep.request] if parsed_sweep else [])
    default_count = SEARCH_SEED_COUNT if parsed_sweep else 1
    seed_range = _build_seed_range(seed, default_count if seeds is None else seeds)
    loaded = _load_problem(problem, steps)
    with show_progress() as on_trial:
        return Report(race_entries(loaded, entries, seed_range, parsed_sweep, on_trial))


def tune(
    optimizers: Optimizers,
    problem: Any = "rosenbrock",
    *,
    params: str | Iterable[str] | Mapping[str, Sequence[float | str] | None] = "lr",
    trials: int = DEFAULT_TRIAL_COUNT,
    steps: int | None = None,
    seeds: int = SEARCH_SEED_COUNT,
    seed: int = 0,
    storage: str | None = DEFAULT_STORAGE,
) -> Report:
    """Search the arguments `params` of each of `optimizers`, and rank each at its best values.

    `params` lists names, or maps them to `(low, high)`, `(low, high, scale)` or None.
    """
    requests, trial_count = _parse_params(params), validate_count("trials", trials)
    entries, seed_range = _build_entries(optimizers, requests), _build_seed_range(seed, seeds)
    loaded = _load_problem(problem, steps)
    with show_progress() as on_trial:
        ranking = tune_entries(
            loaded, entries, seed_range, requests, trial_count, storage, on_trial
        )
    return Report(ranking)


def _load_problem(problem: Any, steps: int | None) -> Problem:
    return load_problem(problem, None if steps is None else validate_count("steps", steps))


def _build_seed_range(seed: int, seed_count: int) -> range:
    first_seed = validate_count("seed", seed, minimum=0)
    return range(first_seed, first_seed + validate_count("seeds", seed_count))


def _build_entries(optimizers: Any, requests: Sequence[RangeRequest]) -> list[Entry]:
    if isinstance(optimizers, Mapping):
        items = list(optimizers.items())
    else:
        is_collection = isinstance(optimizers, Iterable) and not isinstance(optimizers, str)
        items = [(None, item) for item in (optimizers if is_collection else [optimizers])]
    if not items:
        raise Error("`optimizers` must have at least one optimizer, got none")
    entries, label_counts = [], Counter[str]()
    for label, item in items:
        if isinstance(item, Rule):
            optimizer, default_label = (
                instantiate_with_placeholders(item, item, requests),
                item.name,
            )
        elif isinstance(item, Optimizer):
            optimizer, options = item, item.options.get_overrides()
            default_label = format_call(item.hyperparameters, None, options).removesuffix("()")
        else:
            raise Error(f"`optimizers` must be optimizers, such as std.adamw(); got {item!r:.100}")
        label = default_label if label is None else str(label)
        label_counts[label] += 1
        suffix = f" #{label_counts[label]}" if label_counts[label] > 1 else ""
        entries.append(Entry(label + suffix, optimizer))
    return entries


def _split_range(name: str, value: Any, expected: str) -> tuple[float, float, Any]:
    match value:
        case (Real() as low, Real() as high, *rest) if len(rest) < 2:
            return float(low), float(high), rest[0] if rest else None
    raise Error(f"expected (low, high) or (low, high, {expected}) for `{name}`, got {value!r:.100}")


def _parse_sweep(sweep: object) -> Sweep:
    if not (isinstance(sweep, Mapping) and len(sweep) == 1):
        raise Error(
            f'`sweep` must map one name to a range, as in {{"lr": (1e-4, 1)}}, got {sweep!r:.100}'
        )
    ((name, value),) = sweep.items()
    return build_log_sweep(str(name), *_split_range(name, value, "count"))


def _parse_params(params: object) -> list[RangeRequest]:
    names = [params] if isinstance(params, str) else params
    if not (isinstance(names, Iterable) and (names := list(names))) or not all(
        isinstance(name, str) for name in names
    ):
        raise Error(f"`params` must list names, or map them to ranges; got {params!r:.100}")
    requests = []
    for name in names:
        if isinstance(params, Mapping) and params[name] is not None:
            low, high, scale = _split_range(name, params[name], "scale")
            requests.append(RangeRequest(normalize_dotted_name(name), (low, high), scale))
        else:
            requests.append(RangeRequest(normalize_dotted_name(name)))
    return requests
