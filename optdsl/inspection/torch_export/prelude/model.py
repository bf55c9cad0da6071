"""What the parameters of one step share: inputs, global state, facts and the closure."""

import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from optdsl.runtime.facts.names import find_layer_numbers, find_role_glob


def describe_module(params: Any) -> Any:
    """Convert a module to a parameter group that records the types of its layers."""
    if not isinstance(params, torch.nn.Module):
        return params
    group: dict[str, Any] = {"params": list(params.named_parameters())}
    group["embeddings/"], group["convolutions/"] = [], []
    for name, _ in group["params"]:
        owner = params.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, torch.nn.Embedding | torch.nn.EmbeddingBag):
            group["embeddings/"].append(name)
        elif hasattr(owner, "kernel_size"):
            group["convolutions/"].append(name)
    return [group]


class ModelStep:
    """What all parameters share in one step."""

    def __init__(self, optimizer: Any, closure: Any = None, /, **inputs: Any) -> None:
        self.optimizer, self.closure, self.inputs = optimizer, closure, inputs

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return [tensor for group in self.optimizer.param_groups for tensor in group["params"]]

    @functools.cached_property
    def named_tensors(self) -> dict[str, Tensor]:
        groups = self.optimizer.param_groups
        if not all("param_names" in group for group in groups):
            raise ValueError("the rule reads names: pass the module, or its `named_parameters()`")
        names = (name for group in groups for name in group["param_names"])
        return dict(zip(names, self.tensors, strict=True))

    @functools.cached_property
    def names(self) -> dict[Tensor, str]:
        return {tensor: name for name, tensor in self.named_tensors.items()}

    @functools.cached_property
    def layer_numbers(self) -> dict[str, int]:
        return find_layer_numbers(self.named_tensors)

    @functools.cached_property
    def roles(self) -> dict[str, str]:
        """Whether each parameter is an "embedding", a "head" or "hidden", by name."""
        tensors, layers = self.named_tensors, self.layer_numbers
        roles: dict[str, str] = {name: find_role_glob(name, name in layers)[0] for name in tensors}
        for group in self.optimizer.param_groups:
            roles.update(dict.fromkeys(group.get("embeddings/", ()), "embedding"))
        # The only matrix after the blocks that has a token embedding's shape is a head.
        last_layer = max(layers.values(), default=0)
        hidden = [
            name
            for name, role in roles.items()
            if role == "hidden" and layers.get(name, last_layer) == last_layer
            if not any(character.isdigit() for part in name.split(".")[:-2] for character in part)
        ]
        for table in [name for name, role in roles.items() if role == "embedding"]:
            if tensors[table].ndim == 2 and not any(x in table.lower() for x in ("pos", "wpe")):
                heads = [name for name in hidden if tensors[name].shape == tensors[table].shape]
                if len(heads := [name for name in heads if name not in layers] or heads) == 1:
                    roles[heads[0]] = roles[heads[0].removesuffix("weight") + "bias"] = "head"
        return roles

    @functools.cached_property
    def old_global_state(self) -> dict[str, dict[str, Any]]:
        return dict(self.optimizer.state.get("global", {}))

    @functools.cached_property
    def global_writers(self) -> dict[str, Any]:
        """For each global state, the last group that has assigned it in this step."""
        return {}

    def store_global_state(self, label: str, values: Mapping[str, Any], group: Any) -> None:
        """Every parameter computes the same `values`, unless their groups' arguments differ."""
        stored = self.optimizer.state["global"]
        for name, value in values.items():
            if self.global_writers.get(label + name, group) is not group:
                old, new = (torch.as_tensor(x).cpu().double() for x in (stored[label][name], value))
                if not torch.allclose(old, new, rtol=1e-4, atol=0, equal_nan=True):
                    raise ValueError(
                        f"the global state `{label}{name}` is {old} in one parameter group and"
                        f" {new} in another; expected the groups to agree on its arguments"
                    )
            self.global_writers[label + name] = group
        self.optimizer.state["global"] = {**stored, label: {**stored.get(label, {}), **values}}

    def call_closure(self, points: Mapping[Tensor, Tensor]) -> tuple[Any, dict[Tensor, Tensor]]:
        """Return the loss and the gradients at `points`. The weights and gradients are restored."""
        if self.closure is None:
            raise ValueError("the rule evaluates the model, so `step` needs a closure")
        weights = {tensor: tensor.clone() for tensor in points}
        grads = {tensor: tensor.grad for tensor in self.tensors}
        try:
            for tensor, point in points.items():
                tensor.copy_(point)
            for tensor in grads:
                tensor.grad = None
            with torch.enable_grad():
                loss = self.closure()
            return loss, {x: torch.zeros_like(x) if x.grad is None else x.grad for x in points}
        finally:
            for tensor, weight in weights.items():
                tensor.copy_(weight)
            for tensor, grad in grads.items():
                tensor.grad = grad

    def compute_losses(self, points: Mapping[Tensor, Tensor]) -> dict[Tensor, Any]:
        loss = self.call_closure(points)[0]
        return dict.fromkeys(points, loss.detach() if torch.is_tensor(loss) else loss)

    def compute_gradients(self, points: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        return self.call_closure(points)[1]

    def multiply_hessian(self, vectors: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """Differentiate gradients that have a graph, and otherwise take a central difference."""
        if pairs := [
            (x.grad, v) for x, v in vectors.items() if x.grad is not None and x.grad.requires_grad
        ]:
            with torch.enable_grad():
                total: Any = sum((grad * vector).sum() for grad, vector in pairs)
            products = torch.autograd.grad(
                total, list(vectors), retain_graph=True, materialize_grads=True
            )
            return dict(zip(vectors, products, strict=True))
        weight_scale, vector_scale = (
            max(float(x.nan_to_num(0, 0, 0).abs().max()) for x in tensors)
            for tensors in (vectors.keys(), vectors.values())
        )
        eps = max(torch.finfo(x.dtype).eps for x in vectors)
        h = eps ** (1 / 3) * max(1, weight_scale) / (vector_scale or 1)
        upper = self.compute_gradients({x: x + h * v for x, v in vectors.items()})
        lower = self.compute_gradients({x: x - h * v for x, v in vectors.items()})
        return {x: (upper[x].to(v) - lower[x].to(v)) / (2 * h) for x, v in vectors.items()}


def reduce_values(function: Callable[..., Any], values: Mapping[Tensor, Tensor]) -> Any:
    first = next(iter(values.values()))
    return dict.fromkeys(values, function(torch.stack([x.to(first) for x in values.values()])))


def run_in_lockstep(updates: Mapping[Any, Generator[Any, Any, Tensor]]) -> Iterator[Any]:
    """Run all parameters' updates, and yield each one's context and new weights.

    An update is a generator that stops wherever it needs the other parameters. It yields its site
    in the rule, a function of all their values, and its own value. The earliest site resumes first.
    """
    contexts = {context.tensor: context for context in updates}
    replies, requests = dict.fromkeys(contexts), {}
    while replies:
        for tensor, reply in replies.items():
            try:
                requests[tensor] = updates[contexts[tensor]].send(reply)
            except StopIteration as stop:
                yield contexts[tensor], stop.value
        if not requests:
            return
        site, function, _ = min(requests.values(), key=lambda request: request[0])
        waiting = [tensor for tensor, request in requests.items() if request[0] == site]
        replies = function({tensor: requests.pop(tensor)[2] for tensor in waiting})
