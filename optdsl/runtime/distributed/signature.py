"""What all ranks must have in common at a collective call, and its fixed-size header.

Every call starts by gathering one header from each rank. Its size is the same for all calls, eager
or compiled, so this exchange completes whatever the ranks disagree in.
"""

import hashlib
from collections.abc import Mapping, Sequence
from enum import IntEnum, StrEnum
from functools import cached_property

from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.settings.values import HyperparameterValue
from optdsl.runtime.step_function import accepts_int_step


class Status(IntEnum):
    """The first word of a header."""

    EAGER = 0
    COMPILED = 1
    FAILED = 2


class Field(StrEnum):
    """The other words of a header. A difference in one can cause differences in later ones."""

    CALL = "the call or the rule's name"
    PARAMETERS = "the names, shapes or dtypes of the gradients"
    ARGUMENTS = "the rule's arguments"
    OPTIONS = "the options"
    PLAN = "the rule's code or the owners of the parameters"
    STEP = "`step`"


class Description:
    """The values of one `Field` as text, by the name that an error message gives each."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values = values

    @cached_property
    def word(self) -> int:
        return compute_digest(repr(sorted(self.values.items())))


type Signature = Mapping[Field, Description]


def compute_digest(text: str) -> int:
    """Return 31 bits, which fit in an int32."""
    digest = hashlib.blake2s(text.encode(errors="surrogatepass"), digest_size=4).digest()
    return int.from_bytes(digest) >> 1


def list_header_words(status: Status, signature: Signature) -> list[int]:
    return [int(status), *(signature[field].word if field in signature else 0 for field in Field)]


def describe_call(name: str) -> Description:
    return Description({"the call": name})


def describe_arguments(hyperparameters: Hyperparameters) -> Description:
    """A Python function has no comparable description, so the ranks compare its values instead."""

    def describe_value(value: HyperparameterValue) -> str:
        return "a function" if callable(value) and not accepts_int_step(value) else repr(value)

    values = {f"`{key}`": describe_value(x) for key, x in hyperparameters.values.items()}
    values["`param_groups`"] = repr(list(hyperparameters.groups))
    for glob, overrides in hyperparameters.groups.items():
        values |= {f"`{key}` of {glob!r}": describe_value(x) for key, x in overrides.items()}
    for glob, options in hyperparameters.group_options.items():
        values |= {f"`{name}` of {glob!r}": repr(x) for name, x in options.items()}
    return Description(values)


def describe_options(options: Options) -> Description:
    items = vars(options).items()
    return Description({f"`{name}`": repr(value) for name, value in items if name != "shard"})


def describe_difference(ranks: Sequence[int], values: Sequence[Mapping[str, str]]) -> str:
    """Describe the first entry that differs between the two `ranks`. `values` has all ranks'."""
    first, second = (values[rank] for rank in ranks)
    name = next(name for name in {**first, **second} if first.get(name) != second.get(name))
    actual = (f"{values[rank].get(name, 'absent'):.200} on rank {rank}" for rank in ranks)
    return f"{name} is {' and '.join(actual)}"
