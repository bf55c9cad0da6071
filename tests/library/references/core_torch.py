"""PyTorch and packages built on it, with their own defaults unless overridden here."""

import importlib
import importlib.util
import pkgutil
import sys

import pytorch_optimizer
import schedulefree
import torch
from torch import optim
from torch.optim._muon import _zeropower_via_newtonschulz

from optdsl.experiments.timing.optimizer_mappings import pack_tuple_arguments
from tests.library.problem import TRANSFORM_RATE, run_descent
from tests.library.references.torch_adapter import Float64Mode

MATRIX_RULES = ("muon", "muon_adamw", "orthogonalize", "shampoo", "soap")
"""The library reshapes a kernel to (first axis, other axes), so these references get that shape."""


def import_timm_module(module):
    """Import one of timm's optimizer modules, without the imports that need torchvision."""
    for package in ("timm", "timm.optim"):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"timm.optim.{module}")


def make_factory(reference, **fixed):
    return lambda params, **arguments: [
        reference(params.values(), **fixed | pack_tuple_arguments(arguments))
    ]


def make_lazy_factory(path, **fixed):
    """Import the class only when its case is recorded."""
    return lambda params, **arguments: make_factory(pkgutil.resolve_name(path), **fixed)(
        params, **arguments
    )


def build_adafactor(params, eps1=1.1920929e-7, eps2=1e-3, **arguments):
    """PyTorch's eps1 depends on the parameter's dtype. The library's is that of float32."""
    return [optim.Adafactor(params.values(), eps=(eps1, eps2), **arguments)]


def build_muon_adamw(params, embeddings=None, head=None, **arguments):
    adam_names = {"number", "vector", "wide" if embeddings else "embedding", head and "kernel"}
    adam_arguments = {
        key.removeprefix("adam_"): arguments.pop(key) for key in list(arguments) if "adam_" in key
    }
    return [
        optim.Muon(
            [param for name, param in params.items() if name not in adam_names], **arguments
        ),
        optim.AdamW(
            [param for name, param in params.items() if name in adam_names],
            **pack_tuple_arguments(adam_arguments),
        ),
    ]


def build_mars(params, lr=3e-3, lr_1d=None, weight_decay_1d=0.1, **arguments):
    """timm's form, with the authors' defaults."""
    groups = [
        {"params": [param for param in params.values() if param.ndim >= 2]},
        {
            "params": [param for param in params.values() if param.ndim < 2],
            "weight_decay": weight_decay_1d,
        },
    ]
    arguments = {"betas": (0.95, 0.99), "betas_1d": (0.9, 0.95)} | pack_tuple_arguments(arguments)
    return [
        import_timm_module("mars").Mars(groups, lr, lr_1d_factor=(lr_1d or lr) / lr, **arguments)
    ]


def build_adan(params, eps_root, change_weight, **arguments):
    assert eps_root == 0 and change_weight == arguments["beta2"]
    return make_factory(import_timm_module("adan").Adan, no_prox=True, foreach=False)(
        params, **arguments
    )


def build_sgld(params, temperature, **arguments):
    assert temperature == 0
    return [optim.SGD(params.values(), **arguments)]


def build_shampoo(params, eps=1e-6, precondition_frequency=1, **arguments):
    arguments |= {"matrix_eps": eps, "preconditioning_compute_steps": precondition_frequency}
    reference = pytorch_optimizer.Shampoo(params.values(), **arguments)
    # From a count of zero it would multiply by an all-zero root until its first refresh.
    reference.param_groups[0]["step"] = precondition_frequency - 1
    return [reference]


def build_soap(params, max_precond_dim=10000, **arguments):
    return make_factory(pytorch_optimizer.SOAP, max_precondition_dim=max_precond_dim)(
        params, **arguments
    )


def make_transform_factory(transform):
    """Return a factory of SGD that first applies `transform` to the gradients in place."""

    def build_optimizers(params, **arguments):
        reference = optim.SGD(params.values(), TRANSFORM_RATE)
        reference.register_step_pre_hook(lambda *_: transform(list(params.values()), **arguments))
        return [reference]

    return build_optimizers


def clip_each_tensor(params):
    for param in params:
        torch.nn.utils.clip_grad_norm_(param, 1)


def clip_all_tensors(params):
    torch.nn.utils.clip_grad_norm_(params, 1)


def orthogonalize_gradients(params, ns_steps=5, ns_a=3.4445, ns_b=-4.775, ns_c=2.0315, eps=1e-7):
    for param in params:
        matrix = torch.atleast_2d(param.grad)
        result = _zeropower_via_newtonschulz(matrix, (ns_a, ns_b, ns_c), ns_steps, eps)
        param.grad = result.reshape(param.shape)


def build_momentum(params, beta=0.9, **arguments):
    return [optim.SGD(params.values(), TRANSFORM_RATE, beta, **arguments)]


BUILTIN_OPTIMIZERS = "SGD RMSprop Adagrad Adadelta Adam AdamW Adamax NAdam RAdam Rprop ASGD Muon"
FACTORIES = {
    **{name.lower(): make_factory(getattr(optim, name)) for name in BUILTIN_OPTIMIZERS.split()},
    "adafactor": build_adafactor,
    "muon_adamw": build_muon_adamw,
    "mars": build_mars,
    "adan": build_adan,
    "sgld": build_sgld,
    "shampoo": build_shampoo,
    "soap": build_soap,
    "cautious_adamw": make_factory(import_timm_module("adamw").AdamWLegacy, caution=True),
    "stable_adamw": make_lazy_factory("optimi:StableAdamW", lr=1e-3, foreach=False, triton=False),
    "laprop": make_factory(import_timm_module("laprop").LaProp),
    "diffgrad": make_lazy_factory("torch_optimizer:DiffGrad"),
    "qhadam": make_lazy_factory("torch_optimizer:QHAdam"),
    "madgrad": make_lazy_factory("madgrad:MADGRAD"),
    "adamp": make_lazy_factory("adamp:AdamP"),
    "schedule_free_sgd": make_factory(schedulefree.SGDScheduleFree),
    "schedule_free_adamw": make_factory(schedulefree.AdamWScheduleFree),
    "momentum": build_momentum,
    "add_weight_decay": make_factory(optim.SGD, lr=TRANSFORM_RATE, weight_decay=0.01),
    "scale_by_adam": make_factory(optim.Adam, lr=TRANSFORM_RATE),
    "clip_by_norm": make_transform_factory(clip_each_tensor),
    "clip_by_global_norm": make_transform_factory(clip_all_tensors),
    "orthogonalize": make_transform_factory(orthogonalize_gradients),
}


def run_case(case):
    initial_params, rate = case.make_initial_params(), case.arguments.get("lr")

    def to_torch(x):
        is_flattened = case.rule in MATRIX_RULES and x.ndim > 2
        return torch.tensor(x.reshape(len(x), -1) if is_flattened else x)

    def read_weights(get_tensor=lambda param: param):
        return {
            name: get_tensor(param).numpy().reshape(initial_params[name].shape).copy()
            for name, param in params.items()
        }

    def run_step(_, grads, inputs, t):
        for name, param in params.items():
            param.grad = to_torch(grads[name])
        for reference in references:
            for group in reference.param_groups if callable(rate) else ():
                group["lr"] = rate(t)
            with Float64Mode():
                reference.step()
        return read_weights()

    def get_evaluation_weights(_):
        if hasattr(references[0], "eval"):
            references[0].eval()
        return read_weights(lambda param: references[0].state.get(param, {}).get("ax", param))

    params = {name: to_torch(x) for name, x in initial_params.items()}
    references = FACTORIES[case.rule](
        params, **case.arguments | ({"lr": rate(0)} if callable(rate) else {})
    )
    if hasattr(references[0], "train"):
        references[0].train()
    return run_descent(case, run_step, get_evaluation_weights)
