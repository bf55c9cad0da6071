"""The attributes and built-ins that depend on the parameter or on the call site."""

import collections
import copy
import fnmatch
import functools
import hashlib
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from optdsl.inspection.torch_export.prelude.model import ModelStep, reduce_values
from optdsl.inspection.torch_export.prelude.optimizers import (
    copy_state,
    read_parameter,
    write_parameter,
)
from optdsl.inspection.torch_export.prelude.tensors import AllAxes, merge_axes, to_tensor

type Request = Generator[Any, Any, Tensor]


def sample_random(
    distribution: str, key: tuple[Any, ...], shape: Sequence[int], like: Tensor
) -> Tensor:
    """Return a sample that depends only on `key` and on the type of the device."""
    seed = int.from_bytes(hashlib.blake2s(ascii(key).encode(), digest_size=8).digest())
    generator = torch.Generator(like.device).manual_seed(seed)
    if distribution == "normal":
        return like.new_empty(shape).normal_(generator=generator)
    return like.new_empty(shape).uniform_(generator=generator).clamp(min=2**-24)


class Context:
    """One parameter in one step, as one call of a rule sees it."""

    def __init__(self, model: ModelStep, group: dict[str, Any], tensor: Tensor, index: int) -> None:
        self.model, self.group, self.tensor, self.index = model, group, tensor, index
        self.root_state = copy_state(model.optimizer.state[tensor])
        self.param, self.grad = read_parameter(tensor, self.root_state)
        self.labels: tuple[str, ...] = ()
        self.site: tuple[int, ...] = ()
        self.callbacks: list[Callable[[Tensor], None]] = []

    def enter_call(self, label: str, site: tuple[int, ...] = ()) -> Self:
        """Return the context of a call, which has states of its own."""
        context = copy.copy(self)
        context.labels, context.site = (*self.labels, label), self.site + site
        return context

    def commit_step(self, param: Tensor) -> None:
        for callback in self.callbacks:
            callback(param)
        write_parameter(self.tensor, self.root_state, param)
        self.model.optimizer.state[self.tensor] = self.root_state

    @property
    def state(self) -> dict[str, Any]:
        state = self.root_state
        for label in self.labels:
            state = state.setdefault(label, {})
        return state

    def load_global_state(self) -> collections.ChainMap[str, Any]:
        """Return this parameter's replica of the call's model-wide states."""
        label = "".join(self.labels)
        old = self.model.old_global_state.get(label, {})
        old = {name: x.to(self.param) if torch.is_tensor(x) else x for name, x in old.items()}
        new: dict[str, Any] = {}
        self.callbacks.append(lambda _: self.model.store_global_state(label, new, self.group))
        return collections.ChainMap(new, old)

    def has_input(self, name: str) -> bool:
        return self.model.inputs[name] is not None

    def get_input(self, name: str) -> Any:
        if not self.has_input(name):
            raise ValueError(f"`step` needs the keyword argument `{name}`")
        return self.model.inputs[name]

    def get_scalar_input(self, name: str) -> Tensor:
        return to_tensor(self.get_input(name), self.param).clone().reshape(())

    def get_tensor_input(self, name: str) -> Tensor:
        """The input maps parameters to tensors, or lists those in the order of all parameters."""
        values = self.get_input(name)
        value = values[self.tensor if isinstance(values, Mapping) else self.index]
        if value.shape != self.param.shape:
            raise ValueError(f"`{name}` has shape {value.shape}; expected {self.param.shape}")
        return to_tensor(value, self.param).clone()

    def record_metric(self, name: str, value: Any) -> None:
        self.root_state.setdefault("metrics/", {})["".join(self.labels) + name] = value

    def set_evaluation(self, function: Callable[[Tensor], Any], site: tuple[int, ...]) -> None:
        """After the step, store `function(param)`, unless a later site has defined the result."""

        def store_evaluation(param: Tensor) -> None:
            if (*self.site, *site) >= self.root_state.get("evaluation/", {}).get("site", ()):
                weights = to_tensor(function(param), param).expand_as(param)
                self.root_state["evaluation/"] = {"site": self.site + site, "weights": weights}

        self.callbacks.append(store_evaluation)

    @property
    def name(self) -> str:
        return self.model.names[self.tensor]

    def match_name(self, glob: str) -> bool:
        return fnmatch.fnmatchcase(self.name, glob)

    def find_sibling(self, name: str) -> Tensor | None:
        parent, dot, _ = self.name.rpartition(".")
        tensor = self.model.named_tensors.get(parent + dot + name)
        is_valid = tensor is not None and tensor.is_floating_point() and tensor.numel() > 0
        return tensor if is_valid else None

    def has_sibling(self, name: str) -> bool:
        return self.find_sibling(name) is not None

    def get_sibling(self, name: str) -> Tensor:
        if (tensor := self.find_sibling(name)) is None:
            raise ValueError(f"`{self.name}` has no sibling `{name}`; pass frozen parameters too")
        return tensor.to(self.param, copy=True)

    @property
    def role(self) -> str:
        role: str = self.group["role"] or self.model.roles[self.name]
        if role not in ("embedding", "head", "hidden"):
            raise ValueError(f"`role` is {role!r}; expected 'embedding', 'head' or 'hidden'")
        return role

    @property
    def layer_count(self) -> int:
        return max(self.model.layer_numbers.values(), default=-1) + 1

    @property
    def layer_index(self) -> int:
        if self.name in self.model.layer_numbers:
            return self.model.layer_numbers[self.name]
        return -1 if self.role == "embedding" else self.layer_count

    @property
    def batch_axes(self) -> int:
        """The number of leading axes that index separate matrices."""
        count: int = self.group["batch_axes"] or 0
        # The value for all groups leaves plain matrices as they are.
        min_axes = 2 if count == self.model.optimizer.defaults["batch_axes"] else 1
        return count if self.param.ndim - count >= min_axes else 0

    def check_batch_axes(self) -> None:
        shape, convolutions = tuple(self.param.shape), self.group.get("convolutions/")
        is_known = self.group["batch_axes"] is not None or (
            convolutions and self.name in convolutions
        )
        if len(shape) == 3 and shape[:2] != (1, 1) and not is_known:
            raise ValueError(
                f"shape {shape} needs `batch_axes`: 1 for stacked matrices, or 0 for a convolution"
            )

    @property
    def is_matrix(self) -> bool:
        return self.param.ndim - self.batch_axes >= 2

    @property
    def matrix_axes(self) -> tuple[int, ...]:
        axes = range(self.batch_axes, self.param.ndim)
        return tuple(axes) if self.batch_axes else AllAxes(axes)

    def get_channel_axes(self) -> tuple[int, int]:
        """Return the input axis and the output axis."""
        if not self.is_matrix:
            raise ValueError(f"expected a matrix, but got shape {tuple(self.param.shape)}")
        inputs, outputs = {"torch": (1, 0), "mlx": (-1, 0), "jax": (-2, -1)}[self.group["layout"]]
        axes = range(self.batch_axes, self.param.ndim)
        return axes[inputs], axes[outputs]

    @property
    def in_axis(self) -> int:
        return self.get_channel_axes()[0]

    @property
    def out_axis(self) -> int:
        return self.get_channel_axes()[1]

    @property
    def fan_in(self) -> int:
        return math.prod(self.param.shape[self.batch_axes :]) // self.param.shape[self.out_axis]

    @property
    def fan_out(self) -> int:
        return math.prod(self.param.shape[self.batch_axes :]) // self.param.shape[self.in_axis]

    @property
    def fan_in_axes(self) -> tuple[int, ...]:
        self.check_batch_axes()
        axes = self.matrix_axes
        return tuple(axis for axis in axes if axis != self.out_axis) if self.is_matrix else axes

    @property
    def fan_out_axes(self) -> tuple[int, ...]:
        self.check_batch_axes()
        axes = self.matrix_axes
        return tuple(axis for axis in axes if axis != self.in_axis) if self.is_matrix else axes

    def has_parameter_axes(self, x: Tensor) -> bool:
        pairs = zip(x.shape, self.param.shape, strict=False)
        return x.ndim == self.param.ndim and all(size in (1, full) for size, full in pairs)

    def as_matrix(self, x: Tensor) -> Tensor:
        """Reshape `x` to its first axis by all the others. Batch axes stay in front."""
        if x.ndim == 0:
            return x.reshape([1] * (self.batch_axes + 2))
        start = self.batch_axes if self.has_parameter_axes(x) else max(x.ndim - 2, 0)
        return merge_axes(x, start, start + 1)

    def as_matrices(self, x: Tensor, blocks: int = 1) -> Tensor:
        """View a tensor like the parameter as matrices of outputs by inputs."""
        self.check_batch_axes()
        x = x if self.has_parameter_axes(x) else x.expand_as(self.param)
        if self.is_matrix and self.out_axis != self.batch_axes:
            x = merge_axes(x, self.batch_axes, self.out_axis).mT
        else:
            x = merge_axes(x, self.batch_axes, self.batch_axes + 1)
        return x if blocks == 1 else torch.unflatten(x, -2, (blocks, -1))

    def from_matrices(self, x: Tensor) -> Tensor:
        if x.ndim == 0:
            return x.expand_as(self.param)
        if self.is_matrix and self.out_axis != self.batch_axes:
            x = x.reshape(-1, self.param.shape[self.out_axis], x.shape[-1]).mT
        return x.reshape(self.param.shape)

    def draw_sample(
        self, distribution: str, label: str, shape: Sequence[int] | None = None, key: Any = None
    ) -> Tensor:
        """Return the sample of this call site and step, or else that of `key`."""
        shape = self.param.shape if shape is None else shape
        if key is None:
            label, count = "".join(self.labels) + label, self.root_state["step"] - 1
        elif math.isfinite(key):
            label, count = f"{distribution}:key", math.floor(key) % 2**24
        else:
            return self.param.new_full(shape, math.nan)
        random_key = self.group["seed"], self.index, label, count
        return sample_random(distribution, random_key, shape, self.param)

    def wait_for_model(self, function: Any, value: Tensor, site: tuple[int, ...]) -> Request:
        """Return this parameter's result of `function` on the values of all that reach `site`."""
        return to_tensor((yield self.site + site, function, value), self.param)

    def global_sum(self, x: Tensor, site: tuple[int, ...]) -> Request:
        return self.wait_for_model(functools.partial(reduce_values, torch.sum), x.sum(), site)

    def global_max(self, x: Tensor, site: tuple[int, ...]) -> Request:
        return self.wait_for_model(functools.partial(reduce_values, torch.max), x.max(), site)

    def global_min(self, x: Tensor, site: tuple[int, ...]) -> Request:
        return self.wait_for_model(functools.partial(reduce_values, torch.min), x.min(), site)

    def global_mean(self, x: Tensor, site: tuple[int, ...]) -> Request:
        total = yield from self.global_sum(x, (*site, 0))
        return total / (yield from self.global_sum(to_tensor(x.numel(), x), (*site, 1)))

    def global_norm(self, x: Tensor, site: tuple[int, ...]) -> Request:
        return (yield from self.global_sum(x.square(), site)).sqrt()

    def gradient_at(self, point: Tensor, site: tuple[int, ...]) -> Request:
        return self.wait_for_model(self.model.compute_gradients, point, site)

    def loss_at(self, point: Tensor, site: tuple[int, ...]) -> Request:
        return self.wait_for_model(self.model.compute_losses, point, site)

    def hessian_product(self, vector: Tensor, site: tuple[int, ...]) -> Request:
        return self.wait_for_model(self.model.multiply_hessian, vector, site)


def iterate_contexts(model: ModelStep) -> Iterator[Context]:
    """Yield the context of each parameter that has a gradient."""
    pairs = ((group, x) for group in model.optimizer.param_groups for x in group["params"])
    for index, (group, tensor) in enumerate(pairs):
        if tensor.grad is not None and tensor.numel() > 0:
            yield Context(model, group, tensor, index)
