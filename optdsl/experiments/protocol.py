"""Calls the methods of a problem's definition, and checks what they return.

docs/tuning.md specifies the methods. Most are optional, so a definition has no base class.
"""

import statistics
import sys
import sysconfig
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from optdsl.api.optimizer import Optimizer
from optdsl.arrays.lookup import LIBRARY_NAMES, get_adapter
from optdsl.arrays.protocol import ArrayAdapter, ArrayLibrary
from optdsl.compiler import list_declared_inputs, list_defaulted_inputs
from optdsl.diagnostics.errors import Error
from optdsl.runtime.settings.values import convert_to_float
from optdsl.trees.tree_spec import Tree, flatten_tree, get_weights

LIBRARY_DIRECTORIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]) + "/",
)
"""Code in other directories is the user's."""
_EVALUATION_BATCH_COUNT, _EVALUATION_SEED = 20, 2**32
_MAX_FRAME_COUNT = 8


class ProblemError(Error):
    """A fault of the problem. Unlike a rule's error, it ends the whole race."""


class Evaluation(NamedTuple):
    loss: float
    accuracy: float | None = None


def describe_exception(operation: str, error: BaseException) -> ProblemError:
    """Return an error that lists the lines of the user's code through which `error` passed."""
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if not frame.filename.startswith(LIBRARY_DIRECTORIES)]
    locations = [(frame.filename, frame.lineno, frame.line) for frame in own_frames]
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        locations.append((error.filename, error.lineno, (error.text or "").strip()))
        message = error.msg
    lines = [f"\n  {path}:{line}: {text}" for path, line, text in locations if path[0] != "<"]
    summary = f"{operation} raised {type(error).__name__}" + f": {message}" * bool(message)
    return ProblemError(summary + "".join(lines[-_MAX_FRAME_COUNT:]))


def is_torch_module(model: Tree) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def list_weights(model: Tree) -> list[Any]:
    if is_torch_module(model):
        return [parameter.detach() for parameter in model.parameters()]
    return [leaf for leaf in flatten_tree(get_weights(model))[1] if get_adapter(leaf)]


class CheckedDefinition:
    """A definition, with the defaults of its optional members."""

    def __init__(self, definition: Any) -> None:
        self.definition, self._name = definition, type(definition).__name__
        has_loss = self.has_method("compute_loss") or self.has_method("compute_loss_and_gradients")
        if not (has_loss and self.has_method("build_model")):
            raise ProblemError(
                "expected a problem with the method `build_model(seed)`, and either"
                " `compute_loss(model, batch)` or `compute_loss_and_gradients(model, batch)`;"
                f" `{self._name}` lacks {'the first' if has_loss else 'the second'}"
            )
        self.title = str(getattr(definition, "title", self._name))
        self.step_count = getattr(definition, "steps", None)
        if self.step_count is not None:
            self.step_count = validate_count(f"{self._name}.steps", self.step_count)

    def has_method(self, name: str) -> bool:
        return callable(getattr(self.definition, name, None))

    def call_method(self, name: str, *arguments: Any) -> Any:
        try:
            return getattr(self.definition, name)(*arguments)
        except (Exception, SystemExit) as error:
            raise describe_exception(f"`{self._name}.{name}`", error) from error

    def find_model_adapter(self, model: Tree) -> ArrayAdapter:
        adapter = next(map(get_adapter, list_weights(model)), None)
        if not adapter or (adapter.name == "torch" and not is_torch_module(model)):
            raise ProblemError(
                f"`{self._name}.build_model` must return an MLX module, a PyTorch module, or a dict"
                f" or list of MLX or NumPy arrays; got {model!r:.100}"
            )
        return adapter

    def sample_batch(self, rng: np.random.Generator) -> Any:
        return self.call_method("sample_batch", rng) if self.has_method("sample_batch") else None

    def bind_gradients(self, model: Tree) -> Callable[[Any], tuple[Any, Tree]]:
        """Return a function from a batch to the loss and gradients of `model` as it then stands."""
        library = self.find_model_adapter(model).name
        if library == "torch":
            return partial(self._run_backward_pass, model)
        if self.has_method("compute_loss_and_gradients"):
            return partial(self._call_gradient_method, model)
        if library == "numpy":
            raise ProblemError(
                f"`{self._name}` has a model of NumPy arrays, which cannot be differentiated;"
                " expected the method `compute_loss_and_gradients(model, batch)`"
            )
        # This module imports MLX, which is optional.
        from optdsl.arrays.mlx_gradients import differentiate_loss

        return partial(differentiate_loss(model, partial(self._call_loss_method, "mlx")), model)

    def _run_backward_pass(self, model: Tree, batch: Any) -> tuple[Any, None]:
        """The gradients stay in the module's `.grad` attributes."""
        if not self.has_method("compute_loss"):
            raise ProblemError(
                f"`{self._name}` has a PyTorch model; expected `compute_loss(model, batch)`"
            )
        model.zero_grad()
        loss = self._call_loss_method("torch", model, batch)
        try:
            loss.backward()
        except RuntimeError as error:
            raise describe_exception(f"the backward pass of `{self._name}`", error) from error
        return loss.detach(), None

    def _call_loss_method(self, library: ArrayLibrary, model: Tree, batch: Any) -> Any:
        loss = self.call_method("compute_loss", model, batch)
        if not ((adapter := get_adapter(loss)) and adapter.name == library and loss.ndim == 0):
            shape = f" of shape {loss.shape}" if adapter else ""
            raise ProblemError(
                f"`{self._name}.compute_loss` must return a scalar {LIBRARY_NAMES[library]}"
                f" array, got {type(loss).__name__}{shape}"
            )
        return loss

    def _call_gradient_method(self, model: Tree, batch: Any) -> tuple[Any, Tree]:
        result = self.call_method("compute_loss_and_gradients", model, batch)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ProblemError(
                f"`{self._name}.compute_loss_and_gradients` must return the tuple"
                f" (loss, gradients), got {result!r:.100}"
            )
        return result

    def convert_number(self, value: Any, name: str = "loss") -> float:
        try:
            return convert_to_float(value, f"the {name} of `{self._name}`")
        except Error as error:
            raise ProblemError(str(error)) from None

    def list_inputs(self, optimizer: Optimizer) -> list[str]:
        """Return the inputs to supply. Raises `Error` for a required one that has no method."""
        definitions = list(optimizer.hyperparameters.definitions.values())
        declared = sorted(list_declared_inputs(definitions))
        names = [name for name in declared if name == "loss" or self.has_method(f"compute_{name}")]
        if missing := sorted({*declared} - {*names} - list_defaulted_inputs(definitions)):
            raise Error(
                f"`{optimizer.hyperparameters.name}` declares the input `{missing[0]}`, but the"
                f" problem has no method `compute_{missing[0]}(model, batch)`"
            )
        return names

    def _bind_loss(self, model: Tree) -> Callable[[Any], Any]:
        library = self.find_model_adapter(model).name
        if library != "torch" and self.has_method("compute_loss_and_gradients"):
            return lambda batch: self._call_gradient_method(model, batch)[0]
        return partial(self._call_loss_method, library, model)

    def evaluate_model(self, model: Tree) -> Evaluation:
        if not self.has_method("evaluate_model"):
            # The batches are the same in every run, so they add no noise to a comparison.
            rng = np.random.default_rng(_EVALUATION_SEED)
            compute_loss = self._bind_loss(model)
            batch_count = _EVALUATION_BATCH_COUNT if self.has_method("sample_batch") else 1
            losses = (compute_loss(self.sample_batch(rng)) for _ in range(batch_count))
            return Evaluation(statistics.mean(map(self.convert_number, losses)))
        result = self.call_method("evaluate_model", model)
        values = result if isinstance(result, Mapping) else {"loss": result}
        if not {"loss"} <= values.keys() <= set(Evaluation._fields):
            raise ProblemError(
                f"`{self._name}.evaluate_model` must return a number, or a dict with the key"
                f' "loss" and optionally "accuracy"; got the keys {list(values)}'
            )
        return Evaluation(**{name: self.convert_number(x, name) for name, x in values.items()})


def validate_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise Error(f"`{name}` must be an integer of at least {minimum}, got {value!r:.100}")
    return int(value)
