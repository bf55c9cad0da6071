"""Runs a case on any PyTorch optimizer, in float64."""

import inspect
from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode

from optdsl.experiments.timing.optimizer_mappings import pack_tuple_arguments
from tests.library.problem import get_curvature, run_descent

# Some references store their counters in the default dtype.
torch.set_default_dtype(torch.float64)


class Float64Mode(TorchFunctionMode):
    """Replaces the narrower dtypes, in which some references compute whatever their input."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def widen_dtype(x):
            is_float_dtype = isinstance(x, torch.dtype) and x.is_floating_point
            return torch.float64 if is_float_dtype else x

        keywords = keywords or {}
        if function is torch.Tensor.float:
            return arguments[0].double()
        if function in (torch.Tensor.bfloat16, torch.Tensor.half):
            return arguments[0].double().clone()
        result = function(
            *map(widen_dtype, arguments), **{key: widen_dtype(x) for key, x in keywords.items()}
        )
        # A conversion to 16 bits is a copy, which the reference may modify in place.
        is_narrowing = any(x is torch.bfloat16 for x in (*arguments, *keywords.values()))
        return result.clone() if function is torch.Tensor.to and is_narrowing else result


def join_tuple_arguments(reference, arguments):
    """A member that `arguments` lacks has its value from the default tuple of `reference`."""
    joined, parameters = dict(arguments), inspect.signature(reference).parameters
    for name, parameter in parameters.items():
        if isinstance(default := parameter.default, tuple):
            members = [f"{name.removesuffix('s')}{index + 1}" for index in range(len(default))]
            if any(member in joined and member not in parameters for member in members):
                joined[name] = tuple(map(joined.pop, members, default))
    accepted = {name: joined.pop(name) for name in parameters.keys() & joined.keys()}
    return accepted | pack_tuple_arguments(joined)


def run_case(case, build, step=None, flatten=False, create_graph=False):
    shapes, rate = case.parameter_shapes, case.arguments.get("lr")

    def to_torch(x):
        return torch.tensor(x.reshape(len(x), -1) if flatten and x.ndim > 2 else x)

    def read_weights():
        return {name: x.detach().numpy().reshape(shapes[name]).copy() for name, x in params.items()}

    def assign_gradients(grads):
        for name, param in params.items():
            gradient = to_torch(grads[name])
            if create_graph:
                with torch.enable_grad():
                    curvature = to_torch(get_curvature(name, shapes[name]))
                    gradient = gradient + curvature * (param - param.detach())
            param.grad = gradient

    def run_step(_, grads, inputs, t):
        def evaluate_closure():
            new_grads, new_inputs = case.compute_gradients(read_weights(), t)
            assign_gradients(new_grads)
            return torch.tensor(new_inputs["loss"])

        assign_gradients(grads)
        for reference in references:
            for group in reference.param_groups if callable(rate) else ():
                group["lr"] = rate(t)
            if step:
                step(reference, evaluate_closure, inputs)
            else:
                reference.step(evaluate_closure)
        return read_weights()

    def get_evaluation_weights(_):
        if hasattr(references[0], "eval"):
            references[0].eval()
        return read_weights()

    params = {name: to_torch(x).requires_grad_() for name, x in case.make_initial_params().items()}
    initial_arguments = case.arguments | ({"lr": rate(0)} if callable(rate) else {})
    torch.manual_seed(0)
    with Float64Mode():
        built = build(params, replace(case, arguments=initial_arguments))
        references = built if isinstance(built, list) else [built]
        if hasattr(references[0], "train"):
            references[0].train()
        return run_descent(case, run_step, get_evaluation_weights)
