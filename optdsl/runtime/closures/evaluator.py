"""Calls a closure at given weights, validates its result, and restores the model."""

import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.arrays.protocol import Array, is_real_scalar
from optdsl.compiler import ParameterSpec
from optdsl.diagnostics.errors import Error
from optdsl.runtime.interrupts import SignalDeferral
from optdsl.runtime.settings.options import Options
from optdsl.runtime.tied_weights import TiedWeights
from optdsl.runtime.validation import describe_parameter, validate_matching_array
from optdsl.trees.flattened_tree import FlattenedTree, pair_leaves
from optdsl.trees.tree_spec import Tree, assign_leaves, flatten_tree, unflatten_tree

_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23, "float64": 2.0**-52}


class ModelEvaluator:
    """Lists of weights and of gradients are in the order of the leaves of `flattened`."""

    def __init__(
        self,
        closure: Callable[..., Any],
        takes_parameters: bool,
        flattened: FlattenedTree,
        specs: Sequence[ParameterSpec],
        options: Options,
        signals: SignalDeferral,
    ) -> None:
        """Unless `takes_parameters`, the closure reads the weights from the model."""
        self._closure, self._takes_parameters = closure, takes_parameters
        self._flattened, self._specs, self._signals = flattened, specs, signals
        self._model, self._adapter = flattened.model, flattened.adapter
        self._canonical_names = options.canonical_names
        self._model_spec, self._model_leaves = flatten_tree(self._model)
        indices = flattened.spec.indices
        for name in indices.keys() - self._model_spec.indices.keys():
            raise Error(f"there is a gradient for `{name}`, which `parameters()` does not list")
        self._sources = {
            model_index: indices[canonical_name]
            for model_index, name in enumerate(self._model_spec.names)
            if (canonical_name := self._canonical_names.get(name, name)) in indices
        }
        """For each leaf of the model that a point replaces, the index of its replacement."""
        self._originals = list(self._model_leaves)
        for index in self._sources if self._adapter.is_mutable and not takes_parameters else ():
            self._originals[index] = self._adapter.copy_array(self._originals[index])

    def evaluate_model(
        self, weights: Sequence[Array], needs_gradients: bool = True
    ) -> tuple[Any, list[Array]]:
        """Return the loss and the gradients at `weights`."""
        leaves = list(self._model_leaves)
        for model_index, source in self._sources.items():
            leaves[model_index] = weights[source]
        if self._takes_parameters:
            result = self._closure(unflatten_tree(self._model_spec, leaves))
            return self._read_result(result, needs_gradients)
        try:
            self._write_model(leaves)
            return self._read_result(self._closure(), needs_gradients)
        finally:
            # On MLX, this also undoes the closure's own changes, such as of running statistics.
            self._signals.run_atomically(self._restore_model)

    def _write_model(self, leaves: Sequence[Array]) -> None:
        """NumPy arrays are written in place, because the closure may refer to them directly."""
        if self._adapter.is_mutable:
            for index in self._sources:
                self._adapter.write_array(self._model_leaves[index], leaves[index])
        else:
            assign_leaves(self._model_spec, self._model, leaves)

    def _restore_model(self) -> None:
        self._signals.defer_handlers()
        self._write_model(self._originals)

    def _read_result(self, result: Any, needs_gradients: bool) -> tuple[Any, list[Array]]:
        """Copy the result, which may be a view of the weights or a buffer that the closure reuses.

        MLX never computes the gradients that nothing refers to.
        """
        loss, tree = unpack_result(result)
        loss = adapter.copy_array(loss) if (adapter := get_adapter(loss)) else loss
        return loss, self._list_gradients(tree) if needs_gradients else []

    def _list_gradients(self, tree: Tree) -> list[Array]:
        """Return the closure's gradients, in the dtypes of the update's own."""
        flattened = pair_leaves(tree, self._model, "closure's gradient")
        if self._canonical_names:
            flattened = TiedWeights(self._canonical_names, flattened).merged
        by_name, gradients = dict(zip(flattened.spec.names, flattened.gradients, strict=True)), []
        for spec, parameter in zip(self._specs, self._flattened.parameters, strict=True):
            description = f"the closure's gradient of {describe_parameter(spec.name)}"
            if spec.name not in by_name:
                raise Error(f"{description} is missing")
            validate_matching_array(by_name[spec.name], parameter, self._adapter, description)
            dtype = self._adapter.get_dtype(spec.grad_dtype)
            gradients.append(self._adapter.copy_array(by_name[spec.name], dtype))
        return gradients

    def compute_hessian_product(self, vectors: Sequence[Array]) -> list[Array]:
        """Return the product of the Hessian at the update's initial weights with `vectors`."""
        adapter, weights = self._adapter, self._flattened.parameters
        dtypes = [adapter.get_dtype(spec.grad_dtype) for spec in self._specs]
        products = None
        if not adapter.is_mutable:
            # This module imports MLX, which is optional.
            from optdsl.arrays.mlx_gradients import multiply_hessian

            cotangents = [x.astype(dtype) for x, dtype in zip(vectors, dtypes, strict=True)]
            is_traced = adapter.is_traced([weights, vectors])
            products = multiply_hessian(self._compute_gradients, weights, cotangents, is_traced)
        if products is None:
            products = list(map(adapter.convert_array, self._compute_central_difference(vectors)))
        return list(map(adapter.copy_array, products, dtypes))

    def _compute_gradients(self, weights: Sequence[Array]) -> list[Array]:
        return self.evaluate_model(weights)[1]

    def _compute_central_difference(self, vectors: Sequence[Array]) -> list[Array]:
        """The step size balances the error of rounding against that of truncation."""
        weights = list(map(NUMPY.convert_array, self._flattened.parameters))
        vectors = list(map(NUMPY.convert_array, vectors))
        epsilon = max(_EPSILONS[x] for spec in self._specs for x in (spec.dtype, spec.grad_dtype))
        weight_scale, vector_scale = map(_find_max_magnitude, (weights, vectors))
        step_size = epsilon ** (1 / 3) * max(weight_scale, 1) / (vector_scale or 1)

        def compute_shifted_gradients(shift: float) -> list[Array]:
            points = [
                np.asarray(weight.astype(np.float64) + shift * v.astype(np.float64), weight.dtype)
                for weight, v in zip(weights, vectors, strict=True)
            ]
            gradients = self._compute_gradients(list(map(self._adapter.convert_array, points)))
            return list(map(NUMPY.convert_array, gradients))

        pairs = zip(*map(compute_shifted_gradients, (step_size, -step_size)), strict=True)
        return [
            np.asarray(
                (ahead.astype(np.float64) - behind.astype(np.float64)) / (2 * step_size),
                ahead.dtype,
            )
            for ahead, behind in pairs
        ]


def check_closure(closure: object, takes_parameters: bool) -> None:
    """Raise unless `closure` can be called as `ModelEvaluator` calls it."""
    if not callable(closure):
        raise Error(f"`closure` must be a function, not a {type(closure).__name__}")
    try:
        inspect.signature(closure).bind(*[None] * takes_parameters)
    except ValueError:
        pass  # A function written in C may have no signature.
    except TypeError:
        expected = (
            "take one argument, the parameters to evaluate, because only `update` changes the model"
            if takes_parameters
            else "take no arguments, because `update` puts the weights to evaluate in the model"
        )
        raise Error(f"`closure` must {expected}") from None


def unpack_result(result: Any) -> tuple[Any, Tree]:
    """As in MLX's `value_and_grad`, the loss may be the first item of a tuple."""
    if not isinstance(result, tuple | list) or len(result) != 2:
        actual = type(result).__name__
        actual += f" of length {len(result)}" if isinstance(result, tuple | list) else ""
        raise Error(f"`closure` must return a pair (loss, gradients), but it returned: {actual}")
    loss, gradients = result
    loss = loss[0] if isinstance(loss, tuple | list) and loss else loss
    if not (is_real_scalar(loss) if get_adapter(loss) else isinstance(loss, Real)):
        actual = f"shape {loss.shape}" if hasattr(loss, "shape") else f"type {type(loss).__name__}"
        raise Error(f"the loss that `closure` returns must be a real scalar, but it has {actual}")
    return loss, gradients


def _find_max_magnitude(arrays: Sequence[np.ndarray]) -> float:
    """Ignore an infinite weight, such as a mask."""
    return max(float(np.max(abs(x), initial=0, where=np.isfinite(x))) for x in arrays)
