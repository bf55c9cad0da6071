"""Summarizes code and data, so that a study can tell whether they have changed."""

import dis
import hashlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from optdsl.api.schedule import JoinedSchedule, Schedule
from optdsl.arrays.lookup import get_adapter
from optdsl.experiments.protocol import LIBRARY_DIRECTORIES

_MAX_SAMPLED_ELEMENTS = 2**22
_TOLERANCE = 1e-4


class Fingerprint:
    """Covers a value and the user's code and data that it can reach, but no library's internals.

    Floats that were computed differ between machines in their last digits, so they are summed in
    `checksums`, which `match_checksums` compares with a tolerance. All else goes into `digest`.
    """

    def __init__(self, root: object, own_package: str = "") -> None:
        """Code in `own_package` is covered even if it is installed."""
        self._hash, self._own_package = hashlib.sha256(), own_package
        self.checksums, self._checksum_count = [0.0, 0.0], 0
        # The values keep temporary objects alive, so that no `id` is reused.
        visited, pending = dict[int, object](), [root]
        while pending:
            value = pending.pop()
            if value is None or isinstance(value, int | str | bytes | PurePath):
                self._add_text(repr(value))
            elif isinstance(value, float | np.generic):
                self._add_array(np.array(value))
            elif isinstance(value, tuple) or id(value) not in visited:
                visited[id(value)] = value
                self._add_text(type(value).__qualname__)
                pending += (*self._list_children(value), *self._list_attributes(value))
        self.digest = self._hash.hexdigest()

    def _add_text(self, text: str) -> None:
        self._hash.update(text.encode(errors="backslashreplace") + b"\0")

    def _add_array(self, array: np.ndarray) -> None:
        self._add_text(f"{array.dtype}{array.shape}")
        elements = array.flat[:: 1 + array.size // _MAX_SAMPLED_ELEMENTS]
        if array.dtype.kind in "biuSU":
            self._hash.update(elements.tobytes())
        elif array.dtype.kind == "f" or array.dtype.name == "bfloat16":
            elements = elements.astype(np.float64)
            self._hash.update(elements[~np.isfinite(elements)].tobytes())
            elements = np.nan_to_num(elements, posinf=0, neginf=0)
            self._checksum_count += 1
            if 0 < (norm := float(np.linalg.norm(elements))) < math.inf:
                weight = 1.5 + math.sin(self._checksum_count)
                direction = np.cos(np.arange(elements.size, dtype=np.float64) ** 2)
                self.checksums[0] += weight * math.log(norm)
                self.checksums[1] += weight * float(elements @ direction) / norm

    def _list_children(self, value: Any) -> Iterable[object]:
        if adapter := get_adapter(value):
            self._add_array(adapter.view_as_numpy(value))
            return ()
        match value:
            case Schedule():
                return repr(value), value.hyperparameters.values
            case JoinedSchedule():
                return value.schedules, value.boundaries
            case list() | tuple():
                is_numeric = len(value) > 100 and all(type(x) is float for x in value)
                return [np.array(value)] if is_numeric else (len(value), *value)
            case set() | frozenset():
                return sorted(repr(x) for x in value if isinstance(x, int | float | str))
            case Mapping():
                return *value.keys(), *value.values()
            case partial():
                return value.func, value.args, value.keywords
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return [value.fget]
            case cached_property():
                return [value.func]
            case FunctionType() if self._is_own_module(value.__module__):
                return self._iterate_function_parts(value)
            case type() if self._is_own_module(value.__module__):
                members = vars(value).items()
                own_members = {n: x for n, x in members if n[0:2] != "__" or callable(x)}
                return own_members, value.__bases__
            case type() | FunctionType():
                return value.__qualname__, getattr(value, "__wrapped__", None)
        if isinstance(value, ModuleType) or self._is_own_instance(value):
            return ()
        return [getattr(value, "__wrapped__", None)]

    def _is_own_instance(self, value: object) -> bool:
        return isinstance(value, SimpleNamespace) or self._is_own_module(type(value).__module__)

    def _list_attributes(self, value: object) -> Iterable[object]:
        """A container can have a class of the user's too, as a named tuple or an MLX module has."""
        if isinstance(value, type) or not self._is_own_instance(value):
            return ()
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        return type(value), getattr(value, "__dict__", None), slots

    def _iterate_function_parts(self, function: FunctionType) -> Iterator[object]:
        yield function.__defaults__, function.__kwdefaults__
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                yield cell.cell_contents
        codes = [function.__code__]
        for code in codes:
            codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
            for instruction in dis.get_instructions(code):
                argument = instruction.argval
                is_plain = not isinstance(argument, CodeType | frozenset)
                yield f"{instruction.opname} {argument!r}" if is_plain else argument
                if instruction.opname in ("LOAD_GLOBAL", "IMPORT_NAME"):
                    scope = sys.modules if "IMPORT" in instruction.opname else function.__globals__
                    yield self._select_members(scope.get(argument), code.co_names)

    def _select_members(self, value: object, names: Sequence[str]) -> object:
        """Replace a module of the user's by those of its members that have one of `names`."""
        if not (isinstance(value, ModuleType) and self._is_own_module(value.__name__)):
            return value
        members = [vars(value).get(name) for name in names]
        # As in `package.data.load()`. Only submodules are followed, so there is no cycle.
        prefix = f"{value.__name__}."
        submodules = [
            x for x in members if isinstance(x, ModuleType) and x.__name__.startswith(prefix)
        ]
        return members, [self._select_members(submodule, names) for submodule in submodules]

    def _is_own_module(self, name: str | None) -> bool:
        if not name or name.partition(".")[0] in sys.stdlib_module_names:
            return False
        if self._own_package and f"{name}.".startswith(f"{self._own_package}."):
            return True
        path = getattr(sys.modules.get(name), "__file__", None) or ""
        return not path.startswith(LIBRARY_DIRECTORIES) and "site-packages" not in path


def match_checksums(first: list[float], second: list[float]) -> bool:
    return bool(np.allclose(first, second, rtol=0, atol=_TOLERANCE))
