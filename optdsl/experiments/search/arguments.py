"""Read and replace an optimizer's numeric arguments by name, without changing the optimizer.

A name is that of an argument (`lr`), of a wrapped optimizer's (`inner.lr`) or of a schedule's
(`lr.peak`). A prefix may be omitted if it is not needed to tell arguments apart.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from optdsl.api.optimizer import Optimizer
from optdsl.api.schedule import Schedule
from optdsl.diagnostics.errors import Error, make_unknown_argument_error
from optdsl.runtime.settings.group_keys import GroupPredicate
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.values import normalize_argument_name

type ArgumentPath = tuple[str, ...]
"""The key of an optimizer's argument, followed by a key for each nested schedule."""


def list_argument_paths(hyperparameters: Hyperparameters) -> dict[str, ArgumentPath]:
    """Map every accepted name to its path. The outermost argument gets a name without a prefix."""
    paths: dict[str, ArgumentPath] = {}
    for path in sorted(_iterate_paths(hyperparameters), key=len):
        short_name = hyperparameters.get_short_name(path[0])
        for name in (".".join(path), ".".join((short_name, *path[1:]))):
            paths.setdefault(name, path)
        if path[1:]:
            paths.setdefault(path[-1], path)
    return paths


def _iterate_paths(hyperparameters: Hyperparameters) -> Iterator[ArgumentPath]:
    for key in hyperparameters.signature:
        yield (key,)
        if isinstance(value := hyperparameters.values.get(key), Schedule):
            yield from ((key, *path) for path in _iterate_paths(value.hyperparameters))


def normalize_dotted_name(name: str) -> str:
    return ".".join(map(normalize_argument_name, name.split(".")))


def resolve_argument(hyperparameters: Hyperparameters, name: str) -> ArgumentPath:
    """Return the path of a numeric argument, or raise `Error`.

    The name of a scheduled argument refers to the schedule's first argument that is not 0.
    """
    paths = list_argument_paths(hyperparameters)
    if (path := paths.get(normalize_dotted_name(name))) is None:
        message = f"`{hyperparameters.name}` has no argument `{name}`"
        raise make_unknown_argument_error(message, name, paths)
    owner = _get_owner(hyperparameters, path)
    while isinstance(value := owner.values.get(path[-1]), Schedule):
        owner = value.hyperparameters
        keys = [key for key in owner.signature if key in owner.values]
        if not keys:
            break
        path += (max(keys, key=lambda key: owner.values[key] != 0),)
    if callable(value):
        raise Error(
            f"`{name}` of `{hyperparameters.name}` is a function without arguments to vary;"
            " expected a number, or a schedule rule such as cosine(1e-3, 500)"
        )
    if isinstance(value, bool | str | tuple):
        raise Error(f"`{name}` of `{hyperparameters.name}` is {value!r}; expected a number")
    return path


def _get_owner(hyperparameters: Hyperparameters, path: ArgumentPath) -> Hyperparameters:
    for key in path[:-1]:
        schedule = hyperparameters.values[key]
        assert isinstance(schedule, Schedule)
        hyperparameters = schedule.hyperparameters
    return hyperparameters


def get_argument(hyperparameters: Hyperparameters, name: str) -> float | None:
    """Return the argument's value, or None if its default is not one number."""
    path = resolve_argument(hyperparameters, name)
    try:
        value = _get_owner(hyperparameters, path).get_value(path[-1])
    except Error:
        return None
    return float(value) if isinstance(value, int | float) else None


def replace_arguments(
    hyperparameters: Hyperparameters, values: Mapping[str, float]
) -> Hyperparameters:
    """Return a copy with `values`, by name. Raises `Error` if a rule rejects their combination."""
    changes = {resolve_argument(hyperparameters, name): value for name, value in values.items()}
    return _replace_paths(hyperparameters, changes) if changes else hyperparameters


def _replace_paths(
    hyperparameters: Hyperparameters, changes: Mapping[ArgumentPath, float]
) -> Hyperparameters:
    for key in dict.fromkeys(path[0] for path in changes):
        value: object = changes.get((key,))
        if value is None:
            nested = {path[1:]: number for path, number in changes.items() if path[0] == key}
            value = Schedule(_replace_paths(_get_owner(hyperparameters, (key, "")), nested))
        hyperparameters = hyperparameters.replace_value(key, value)
    hyperparameters.validate_values()
    return hyperparameters


def copy_optimizer(
    optimizer: Optimizer, values: Mapping[str, float], **options: object
) -> Optimizer:
    """Return an optimizer without state, with the arguments `values` and the `options` replaced."""
    hyperparameters = replace_arguments(optimizer.hyperparameters, values)
    # A predicate records its outcomes, which must not reach the original.
    predicates = {
        name: GroupPredicate(predicate.function) if predicate.function else predicate
        for name, predicate in hyperparameters.predicates.items()
    }
    if predicates:
        hyperparameters = replace(hyperparameters, predicates=predicates)
    return Optimizer(hyperparameters, optimizer.options.replace_values(**options))
