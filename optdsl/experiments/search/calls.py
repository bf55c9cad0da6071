"""Format an optimizer as a call that both the command line and Python accept."""

import math
from collections.abc import Mapping
from typing import Any

from optdsl.api.schedule import Schedule
from optdsl.runtime.settings.hyperparameters import Hyperparameters


def format_call(
    hyperparameters: Hyperparameters, name: str | None, options: Mapping[str, Any]
) -> str:
    """Return a call with `options`, the groups, and the arguments that are not at their defaults.

    `name` replaces the name of the outermost rule.
    """
    name = name or hyperparameters.definitions[""].declaration.name.text
    groups = {
        glob: {**values, **hyperparameters.group_options.get(glob, {})}
        for glob, values in hyperparameters.groups.items()
    }
    keywords = {**options, "param_groups": groups} if groups else options
    arguments = [f"{key}={_format_value(value)}" for key, value in keywords.items()]
    return f"{name}({', '.join(_list_arguments(hyperparameters, '') + arguments)})"


def _format_rule(hyperparameters: Hyperparameters, prefix: str) -> str:
    name = hyperparameters.definitions[prefix].declaration.name.text
    return f"{name}({', '.join(_list_arguments(hyperparameters, prefix))})"


def _list_arguments(hyperparameters: Hyperparameters, prefix: str) -> list[str]:
    arguments = []
    for parameter in hyperparameters.definitions[prefix].declaration.parameters:
        name = parameter.name.text
        if f"{(key := prefix + name)}." in hyperparameters.definitions:
            arguments.append(f"{name}={_format_rule(hyperparameters, f'{key}.')}")
        elif (value := hyperparameters.values.get(key)) is not None:
            default = hyperparameters.signature[key].literal_default
            arguments += [f"{name}={_format_value(value)}"] * (value != default)
    return arguments


def _format_value(value: Any) -> str:
    match value:
        case Schedule():
            return _format_rule(value.hyperparameters, "")
        case float() if math.isinf(value):
            # Python has no literal `inf`.
            return "1e999" if value > 0 else "-1e999"
        case float():
            return repr(value).removesuffix(".0")
        case tuple():
            return f"[{', '.join(map(_format_value, value))}]"
        case dict():
            items = (f"{_format_value(key)}: {_format_value(x)}" for key, x in value.items())
            return f"{{{', '.join(items)}}}"
        case str() if value.isprintable() and not {'"', "\\"} & set(value):
            # A shell command puts the call in single quotes.
            return f'"{value}"'
    return getattr(value, "__name__", None) or repr(value)
