"""The keyword options that a rule takes besides its own arguments."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any, Self, get_args

from optdsl.arrays.protocol import format_dtype
from optdsl.backends.registry import BACKENDS
from optdsl.compiler import ROLES, DeclarationKind, Layout, Role
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.ir.storage_format import INT4_SIGNED, INT8, Storage
from optdsl.ir.types import DType

_LOW_PRECISION_STORAGE: Mapping[str, Storage] = {
    "bfloat16": DType.BFLOAT16,
    "int8": INT8,
    "int4": INT4_SIGNED,
}
"""The compiler replaces the signed 4-bit format by the one that suits each state."""
OPTION_CHOICES = {
    "backend": ("auto", *BACKENDS),
    "state_dtype": ("float32", *_LOW_PRECISION_STORAGE),
    "rounding": ("stochastic", "nearest"),
    "layout": get_args(Layout),
    "role": ROLES,
}
GROUP_OPTION_NAMES = ("state_dtype", "batch_axes", "role")
"""The options that a group of `param_groups` may set."""
_OPTION_NAMES: Mapping[DeclarationKind, tuple[str, ...]] = {
    "optimizer": (
        "backend",
        "param_groups",
        "tied",
        "state_dtype",
        "rounding",
        "seed",
        "layout",
        "batch_axes",
        "role",
        "shard",
        "check_finite",
        "metrics",
    ),
    "transform": ("backend", "param_groups", "state_dtype", "seed", "layout", "batch_axes", "role"),
    "initializer": ("backend", "seed", "layout", "batch_axes", "role"),
    "schedule": (),
}


@dataclass(frozen=True)
class Options:
    backend: str = "auto"
    tied: tuple[tuple[str, ...], ...] = ()
    state_dtype: str = "float32"
    rounding: str = "stochastic"
    seed: int | None = None
    layout: Layout = "mlx"
    batch_axes: int | None = None
    role: Role | None = None
    shard: Any = None
    """An `mx.distributed.Group` of more than one rank, or None."""
    check_finite: bool = False
    metrics: bool = False

    def __deepcopy__(self, memo: object) -> Self:
        """Options are immutable, and an `mx.distributed.Group` cannot be copied."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self.shard is not None:
            raise Error("a sharded optimizer cannot be pickled; use `save_state` on every rank")
        return vars(self)

    @property
    def state_storage(self) -> Storage | None:
        """The storage of the states that allow low precision, or None for full precision."""
        return get_state_storage(self.state_dtype)

    @property
    def canonical_names(self) -> dict[str, str]:
        """For each tied name, the first name of its tie."""
        return {name: tie[0] for tie in self.tied for name in tie}

    def replace_values(self, **values: Any) -> Self:
        """Return a copy with `values`, which come from the user and are validated."""
        return replace(self, **{name: validate_option(name, x) for name, x in values.items()})

    def get_overrides(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        return {
            field.name: value
            for field in fields(self)
            if (value := getattr(self, field.name)) != field.default
        }


def list_option_names(kind: DeclarationKind) -> tuple[str, ...]:
    return _OPTION_NAMES[kind]


def get_state_storage(state_dtype: str) -> Storage | None:
    return _LOW_PRECISION_STORAGE.get(state_dtype)


def validate_option(name: str, value: Any) -> Any:
    """Return the user's `value` of the option `name` in its canonical form."""
    if name in ("batch_axes", "role") and value is None:
        return None
    if name == "batch_axes":
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
            raise Error(f"`batch_axes` must be a non-negative integer, not {value!r}")
        return int(value)
    if name == "state_dtype" and not isinstance(value, str | Real):
        value = dtype_name if (dtype_name := format_dtype(value)) in OPTION_CHOICES[name] else value
    if name in OPTION_CHOICES and not (isinstance(value, str) and value in OPTION_CHOICES[name]):
        raise make_unknown_name_error(f"`{name}` cannot be {value!r}", value, OPTION_CHOICES[name])
    if name == "seed" and value is not None:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise Error(f"`seed` must be an integer, not {value!r}")
        return int(value)
    if name in ("check_finite", "metrics") and not isinstance(value, bool):
        raise Error(f"`{name}` must be True or False, not {value!r}")
    if name == "shard" and value is not None:
        mx = sys.modules.get("mlx.core")
        if not (mx and isinstance(value, mx.distributed.Group)):
            raise Error(f"`shard` must be a group from mx.distributed.init(), not {value!r}")
        return value if value.size() > 1 else None
    return _validate_ties(() if value is None else value) if name == "tied" else value


def _validate_ties(ties: Any) -> tuple[tuple[str, ...], ...]:
    def is_tie(tie: Any) -> bool:
        is_sequence = isinstance(tie, list | tuple) and len(tie) > 1
        return is_sequence and all(isinstance(name, str) for name in tie)

    if not isinstance(ties, list | tuple) or not all(map(is_tie, ties)):
        raise Error(
            '`tied` must list groups of names, as in [("embed.weight", "head.weight")],'
            f" not {ties!r:.200}"
        )
    names = [name for tie in ties for name in tie]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise Error(
            f"`tied` names `{repeated[0]}` twice; put all of one weight's names in one group"
        )
    return tuple(tuple(tie) for tie in ties)
