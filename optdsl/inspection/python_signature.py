"""Describes a rule's arguments to `inspect.signature` and `help`."""

import keyword
from collections.abc import Iterable
from inspect import Parameter, Signature

from optdsl.compiler import RuleArgument


class _DefaultSource(str):
    """A default that depends on other arguments. It is shown as it is written."""

    __repr__ = str.__str__


def _convert_default(argument: RuleArgument) -> object:
    value, source = argument.literal_default, argument.default_source
    if source is None:
        return Parameter.empty
    if value is None:
        return _DefaultSource(source)
    return int(source) if source.removeprefix("-").isdecimal() else value


def build_signature(
    arguments: Iterable[RuleArgument], positional_count: int, has_options: bool
) -> Signature:
    """From an argument that Python cannot declare at its position, the rest are keyword-only."""
    parameters: list[Parameter] = []
    for index, argument in enumerate(arguments):
        default = _convert_default(argument)
        follows_default = bool(parameters) and parameters[-1].default is not Parameter.empty
        is_reserved = keyword.iskeyword(argument.name) or argument.name == "options"
        if is_reserved or (default is Parameter.empty and follows_default):
            positional_count = min(positional_count, index)
        has_options |= is_reserved
        if not is_reserved:
            is_positional = index < positional_count
            kind = Parameter.POSITIONAL_OR_KEYWORD if is_positional else Parameter.KEYWORD_ONLY
            parameters.append(Parameter(argument.name, kind, default=default))
    return Signature(parameters + [Parameter("options", Parameter.VAR_KEYWORD)] * has_options)
