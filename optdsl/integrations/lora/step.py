"""Computes the gradients of one accumulation window, and updates the model with their mean."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

from optdsl.api.optimizer import Optimizer
from optdsl.api.rules import std
from optdsl.arrays.lookup import load_adapter
from optdsl.compiler import list_declared_inputs
from optdsl.compiler.rule_features import evaluates_model
from optdsl.diagnostics.errors import Error
from optdsl.integrations.lora.batches import Batch
from optdsl.integrations.lora.datasets import BatchError
from optdsl.integrations.lora.model import flatten_weights
from optdsl.integrations.lora.ranks import get_rank_count
from optdsl.integrations.lora.upstream import lm_trainer, mx, nn, trees
from optdsl.runtime.state.tree import copy_dicts
from optdsl.trees.tree_spec import Tree

INPUT_NAMES = ("loss", "hessian")
type _Differentiator = Callable[..., tuple[tuple[Any, Any], Tree]]
"""Maps a model and a batch to the loss and the token count, and to a tree like the gradients."""


class UpdateFault(Enum):
    """What the guard against non-finite values has done. The values are shown to the user."""

    SKIPPED = "skipped the update: the loss or a gradient is not finite"
    ZEROED = "replaced the gradients that are not finite by 0"


class TrainingStep:
    """The gradient and the update are separate compiled functions.

    So the update is traced once and not for each sequence length, a non-finite gradient never
    reaches the optimizer, and the ranks communicate while no GPU work is waiting. With gradient
    release they are one function, and `accumulate_batch` updates the model.
    """

    def __init__(
        self, model: Any, optimizer: Optimizer, settings: SimpleNamespace, releases_gradients: bool
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._window_size: int = settings.grad_accumulation_steps
        self._skips_nonfinite = settings.skip_nonfinite
        max_norm = settings.max_grad_norm
        self._clip = std.clip_by_global_norm(max_norm=max_norm) if max_norm else None
        definitions = list(optimizer.hyperparameters.definitions.values())
        self._input_names = list_declared_inputs(definitions)
        self._needs_batches = evaluates_model(definitions) or "hessian" in self._input_names
        self._differentiate = nn.value_and_grad(model, lm_trainer.default_loss)
        self._batches: list[Batch] = []
        self._losses: list[Any] = []
        self._gradient_sum: Tree = None

        model_state = [model.state, mx.random.state]
        self._state = [*model_state, optimizer.state]
        add_gradients = partial(self._add_gradients, self._differentiate)
        self._run_accumulation = mx.compile(add_gradients, model_state, model_state)
        self._releases_gradients = releases_gradients
        self._run_minimization = mx.compile(self._minimize_loss, self._state, self._state)
        self._release_fault: UpdateFault | None = None
        # A trace would keep the activations of all batches, and depend on each one's length.
        is_update_eager = self._needs_batches and self._window_size * get_rank_count() > 1
        self._run_update: Callable[..., None] = (
            self._update_model
            if is_update_eager
            else mx.compile(self._update_model, self._state, self._state)
        )

    @property
    def is_window_complete(self) -> bool:
        return len(self._batches) == self._window_size

    def accumulate_batch(self, batch: Batch) -> tuple[float, int]:
        """Add the gradients of `batch` to the window. Return this rank's loss and token count."""
        if self._releases_gradients:
            loss, token_count, self._release_fault = self._update_with_release(batch)
        else:
            with _report_failed_batch(batch, partial(self._model.update, self._model.parameters())):
                loss, token_count, self._gradient_sum = self._run_accumulation(
                    batch, self._gradient_sum
                )
                mx.eval(loss, token_count, self._gradient_sum, self._state)
        self._batches.append(batch)
        self._losses.append(loss)
        return loss.item(), token_count.item()

    def apply_window(self) -> UpdateFault | None:
        """Update the model, and start a new window."""
        if self._releases_gradients:
            self._batches, self._losses = [], []
            return self._release_fault
        loss, gradients = _average_over_ranks(self._losses, self._gradient_sum, mx.eval)
        batches, self._batches, self._losses, self._gradient_sum = self._batches, [], [], None
        if self._skips_nonfinite and not is_finite([loss, gradients]):
            return UpdateFault.SKIPPED
        with _report_failed_update():
            self._run_update(loss, gradients, batches if self._needs_batches else None)
            del gradients  # MLX can then free each one after its use.
            mx.eval(self._state)
        return None

    def _update_with_release(self, batch: Batch) -> tuple[Any, Any, UpdateFault | None]:
        """Evaluate the forward pass first, so that the lazy update can still be discarded."""
        weights, state = self._model.parameters(), copy_dicts(self._optimizer.state)
        discard_update = partial(self._restore_arrays, weights, state)
        with _report_failed_batch(batch, discard_update):
            loss, token_count, finite_flags = self._run_minimization(batch)
            mx.eval(loss, token_count)
        if self._skips_nonfinite and not math.isfinite(loss.item()):
            discard_update()
            return loss, token_count, UpdateFault.SKIPPED
        del weights, state, discard_update  # MLX can then reuse the old buffers.
        with _report_failed_update():
            mx.eval(finite_flags, self._state)
        return loss, token_count, None if all(finite_flags) else UpdateFault.ZEROED

    def _restore_arrays(self, weights: Tree, state: Tree) -> None:
        self._model.update(weights)
        # An assignment to `optimizer.state` would copy the arrays.
        self._optimizer._state.replace_tree(state)

    def _minimize_loss(self, batch: Batch) -> tuple[Any, Any, list[Any]]:
        """Return the loss, the token count, and for each tested gradient whether it is finite."""
        finite_flags = []

        def zero_if_nonfinite(gradient: Any) -> Any:
            finite_flags.append(is_finite(gradient))
            return mx.where(finite_flags[-1], gradient, 0)

        guard = partial(trees.tree_map, zero_if_nonfinite) if self._skips_nonfinite else None
        loss, token_count = self._optimizer._minimize_loss(
            self._model, lm_trainer.default_loss, batch, {}, guard
        )
        return loss, token_count, finite_flags

    def _add_gradients(
        self, differentiate: _Differentiator, batch: Batch, gradient_sum: Tree
    ) -> tuple[Any, Any, Tree]:
        (loss, token_count), gradients = differentiate(self._model, *batch)
        if gradient_sum is not None:
            gradients = trees.tree_map(operator.add, gradients, gradient_sum)
        return loss, token_count, gradients

    def _update_model(self, loss: Any, gradients: Tree, batches: Sequence[Batch] | None) -> None:
        gradients = self._divide_by_window_size(gradients)
        if self._clip:
            gradients, _ = self._clip.transform(gradients)
        closure = partial(self._evaluate_window, batches, self._differentiate) if batches else None
        inputs = {"loss": loss} if "loss" in self._input_names else {}
        if batches and "hessian" in self._input_names:
            inputs["hessian"] = self._evaluate_window(batches, _estimate_hessian_diagonal)[1]
        self._optimizer.update(self._model, gradients, closure=closure, **inputs)

    def _evaluate_window(
        self, batches: Sequence[Batch], differentiate: _Differentiator
    ) -> tuple[Any, Tree]:
        """Return the mean loss and gradients over `batches` and all ranks."""
        # Inside `hessian_product`, `mx.eval` would detach the gradients from the weights.
        leaves = list(flatten_weights(self._model.trainable_parameters()).values())
        is_traced = load_adapter("mlx").is_traced(leaves)
        evaluate_arrays = (lambda *_: None) if is_traced else mx.eval
        if is_traced and get_rank_count() > 1:
            self._model.update(_mark_replicated(self._model.trainable_parameters()))
        weights, losses, gradient_sum = self._model.trainable_parameters(), [], None
        for batch in batches:
            loss, _, gradient_sum = self._add_gradients(differentiate, batch, gradient_sum)
            self._model.update(weights)
            losses.append(loss)
            evaluate_arrays(loss, gradient_sum)
        loss, gradients = _average_over_ranks(losses, gradient_sum, evaluate_arrays)
        return loss, self._divide_by_window_size(gradients)

    def _divide_by_window_size(self, gradients: Tree) -> Tree:
        size = self._window_size
        return trees.tree_map(lambda x: x / size, gradients) if size > 1 else gradients


def describe_release_blocker(optimizer: Optimizer, settings: SimpleNamespace) -> str | None:
    """Return what makes a step hold every gradient, besides the rule's own code."""
    input_names = list_declared_inputs(list(optimizer.hyperparameters.definitions.values()))
    causes = {
        "the ranks average them": get_rank_count() > 1,
        "--grad-accumulation-steps sums them": settings.grad_accumulation_steps > 1,
        "the rule takes a Hessian estimate": "hessian" in input_names,
        "--max-grad-norm needs their norm; `lagged_clipped` does not": settings.max_grad_norm,
    }
    return next((cause for cause, applies in causes.items() if applies), None)


@contextmanager
def _report_failed_batch(batch: Batch, restore_arrays: Callable[[], object]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        # A failed trace leaves placeholders in what it has captured.
        restore_arrays()
        raise BatchError(
            f"MLX cannot compute the gradients of a batch of shape {batch[0].shape}: {error}"
        ) from None


@contextmanager
def _report_failed_update() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        raise Error(f"the update has failed: {error}") from None


def is_finite(tree: Tree) -> Any:
    """Return a lazy boolean scalar."""
    # A maximum propagates NaN, and two reductions need no temporary of a leaf's size.
    leaves = [leaf for _, leaf in trees.tree_flatten(tree) if leaf.size]
    extremes = [extreme for leaf in leaves for extreme in (leaf.max(), leaf.min())]
    return mx.isfinite(mx.stack(extremes or [mx.array(0)])).all()


def _estimate_hessian_diagonal(model: Any, tokens: Any, lengths: Any) -> tuple[Any, Tree]:
    """Apply Sophia's Gauss-Newton-Bartlett estimator (Liu et al. 2023).

    The estimate is the squared gradient for targets sampled from the model, times their count.
    """

    def compute_sampled_loss() -> Any:
        logits = model(tokens[:, :-1])
        targets = mx.stop_gradient(mx.random.categorical(logits)).astype(tokens.dtype)
        sampled_tokens = mx.concatenate([tokens[:, :1], targets], axis=1)
        return lm_trainer.default_loss(lambda _: logits, sampled_tokens, lengths)

    (loss, token_count), gradients = nn.value_and_grad(model, compute_sampled_loss)()
    return (loss, token_count), trees.tree_map(lambda x: token_count * x * x, gradients)


def _average_over_ranks(
    losses: Sequence[Any], gradients: Tree, evaluate_arrays: Callable[..., None]
) -> tuple[Any, Tree]:
    # Separate evaluations order the collective calls in the same way on every rank.
    evaluate_arrays(loss := nn.average_gradients(mx.stack(list(losses)).mean()))
    evaluate_arrays(gradients := nn.average_gradients(gradients))
    return loss, gradients


def _mark_replicated(weights: Tree) -> Tree:
    """Return `weights`, with a derivative that sums over the ranks.

    MLX differentiates `all_sum` as the identity, so `hessian_product` would otherwise see only this
    rank's batches.
    """
    names, leaves = zip(*trees.tree_flatten(weights), strict=True)

    def sum_cotangents(_: Any, cotangents: Sequence[Any], __: Any) -> tuple[Any, ...]:
        return tuple(x * get_rank_count() for x in nn.average_gradients(list(cotangents)))

    identity = mx.custom_function(lambda *arrays: arrays)
    identity.vjp(sum_cotangents)
    return trees.tree_unflatten(list(zip(names, identity(*leaves), strict=True)))
