"""`Initializer`: an initializer rule with its arguments, which maps a template to a new array."""

# Only an unseeded call on NumPy arrays needs it.
__lazy_modules__ = ["secrets"]

import functools
import math
import operator
import secrets
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from optdsl.api.display import ReprMixin
from optdsl.arrays.lookup import get_adapter, load_adapter
from optdsl.arrays.protocol import Array, ArrayAdapter, ArrayLibrary, format_dtype
from optdsl.backends.base import ReseedableRunner
from optdsl.backends.registry import BACKENDS
from optdsl.diagnostics.errors import Error, make_unknown_name_error
from optdsl.ir.ops import SAMPLE_OPS, Op
from optdsl.ir.types import FLOAT_DTYPES, DType
from optdsl.lru import LruList
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation, Executable, ExecutionMode
from optdsl.runtime.parameters import derive_random_key
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.specialization import Specialization
from optdsl.runtime.validation import MAX_ELEMENT_COUNT
from optdsl.trees.flattened_tree import FlattenedTree
from optdsl.trees.tree_spec import Tree, TreeSpec

_EXECUTABLE_CACHE_SIZE = 16
_MLX_FAN_MODES = ("fan_in", "fan_out")
"""MLX's initializers take one of these after the array, where an `Initializer` takes a name."""


class Initializer(ReprMixin):
    """A function from a template array to its initial value."""

    def __init__(
        self, hyperparameters: Hyperparameters, options: Options, call_count: int = 0
    ) -> None:
        for key in hyperparameters.resolve_group().schedules:
            raise Error(f"`{key}` cannot be a schedule: an initializer runs once")
        self._engine, self._options = Engine(hyperparameters, options), options
        self._call_count = call_count
        """The number of calls without a name."""
        self._executables = LruList[tuple[object, dict[ExecutionMode, Executable]]](
            _EXECUTABLE_CACHE_SIZE
        )
        # A runner holds the addresses and the random keys of the call in progress.
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Initializer, (self.hyperparameters, self.options, self._call_count)

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self._engine.hyperparameters

    @property
    def options(self) -> Options:
        return self._options

    def __call__(self, like: Array, name: str | None = None) -> Array:
        """Return a new array with the library, shape and dtype of `like`."""
        if name is not None and not isinstance(name, str):
            raise Error(f"`name` must be a string, not {name!r}; the dtype is that of the template")
        if name in _MLX_FAN_MODES and "mode" in self.hyperparameters.signature:
            raise Error(
                f"`name` must be a parameter's name, not the mode {name!r};"
                f" pass `mode={name!r}` to `{self.hyperparameters.name}` itself"
            )
        return self._create_arrays({name or "": like}, is_named=name is not None)[0]

    def many(self, templates: Mapping[str, Array], model: Tree = None) -> dict[str, Array]:
        """Return the result of a call with each name and template, in the fewest launches.

        `model` is the tree that has these names. Its modules tell what each parameter is.
        """
        results = self._create_arrays(dict(templates), True, model) if templates else []
        return dict(zip(templates, results, strict=True))

    def sample(
        self, shape: int | Sequence[int], dtype: Any = "float32", name: str | None = None
    ) -> Array:
        """Return a new NumPy array, or an MLX array if the backend takes only those."""
        backend = BACKENDS.get(self.options.backend)
        adapter = load_adapter(backend.array_libraries[0] if backend else "numpy")
        if (dtype_name := format_dtype(dtype)) not in FLOAT_DTYPES:
            raise make_unknown_name_error(f"`dtype` cannot be {dtype!r}", dtype_name, FLOAT_DTYPES)
        array_dtype = adapter.get_dtype(DType(dtype_name))
        return self(_create_placeholder(adapter.name, _validate_shape(shape), array_dtype), name)

    def _create_arrays(
        self, templates: dict[str, Array], is_named: bool, model: Tree = None
    ) -> list[Array]:
        for name, template in templates.items():
            if get_adapter(template) is None:
                raise Error(
                    f"the template{f' of `{name}`' * bool(name)} is a {type(template).__name__},"
                    " not a NumPy or MLX array; `sample` takes a shape"
                )
        spec, arrays = TreeSpec((name,) for name in templates), templates.values()
        flattened = FlattenedTree(
            templates if model is None else model, spec, list(arrays), list(arrays)
        )
        adapter = flattened.adapter
        with self._lock:
            specialization = self._engine.specialize_tree(flattened, None)
            self._share_executables(specialization, adapter)
            if not adapter.is_mutable:
                _replace_unread_templates(flattened, specialization)
            if any(p.uses_op(*SAMPLE_OPS) for p in specialization.distinct_parameters):
                self._set_seed(specialization, self._choose_seed(is_named, adapter))
            self._engine.run_step(flattened, None, {}, Donation())
            self._call_count += not is_named
        # The engine passes a template without elements through.
        return [
            x if x.size else adapter.module.zeros(x.shape, x.dtype) for x in flattened.parameters
        ]

    def _share_executables(self, specialization: Specialization, adapter: ArrayAdapter) -> None:
        """After lowering, a name only selects a random key, so equal layers compile once."""
        parameters = specialization.parameters
        key = (
            adapter.name,
            *(
                (p.index, p.lowered, p.spec.shape, p.spec.layer_index, p.spec.layer_count)
                for p in parameters
            ),
        )
        entry = next((entry for entry in self._executables if entry[0] == key), (key, {}))
        _, specialization.executables = self._executables.mark_used(entry)

    def _choose_seed(self, is_named: bool, adapter: ArrayAdapter) -> int:
        if (seed := self.options.seed) is not None:
            # Without names, layers of equal shape would otherwise get equal values.
            return seed if is_named else seed * 2**64 + self._call_count
        if adapter.name == "numpy":
            return secrets.randbits(64)
        words = adapter.module.random.randint(0, 2**24, (3,))
        if adapter.is_traced([words]):
            raise Error("inside a transformation, an initializer needs a `seed`")
        return int.from_bytes(np.asarray(words).tobytes())

    def _set_seed(self, specialization: Specialization, seed: int) -> None:
        """An executable costs far more than a small tensor, so it is kept if its runner allows."""
        self._engine.options, specs = replace(self.options, seed=seed), specialization.specs
        for mode, executable in list(specialization.executables.items()):
            # A compiled graph keeps calling its runner, whose keys must then stay as they are.
            if isinstance(executable.runner, ReseedableRunner) and not executable.is_traced:
                executable.runner.set_random_keys(
                    [
                        [derive_random_key(seed, specs[index].name) for index in group.indices]
                        for group in executable.groups
                    ]
                )
            else:
                del specialization.executables[mode]


def _replace_unread_templates(flattened: FlattenedTree, specialization: Specialization) -> None:
    """A new module's weights are lazy. Those that the rule does not read are never computed."""
    for parameter in specialization.parameters:
        if not parameter.uses_op(Op.PARAM):
            template = flattened.parameters[index := parameter.index]
            placeholder = _create_placeholder(
                flattened.adapter.name, template.shape, template.dtype
            )
            flattened.parameters[index] = flattened.gradients[index] = placeholder


@functools.lru_cache(maxsize=256)
def _create_placeholder(library: ArrayLibrary, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return an array of zeros that takes no memory."""
    adapter = load_adapter(library)
    zeros = adapter.module.broadcast_to(adapter.module.zeros((), dtype), shape)
    adapter.evaluate_arrays([zeros])
    return zeros


def _validate_shape(shape: Any) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        lengths = (-1,)
    if any(length < 0 for length in lengths):
        raise Error(f"`shape` must be non-negative integers, not {shape!r}")
    if math.prod(max(length, 1) for length in lengths) > MAX_ELEMENT_COUNT:
        raise Error(f"`shape` {lengths} has 2^31 elements or more")
    return lengths
