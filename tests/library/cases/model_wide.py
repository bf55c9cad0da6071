"""Wrappers that adapt the rate or the clipping threshold of the whole model."""

import numpy as np

from tests.library.declarations import RuleTraits, make_wrapper_cases
from tests.library.peers import optax_peer, torch_peer

PARAMETER_NAMES = ("vector", "tall")
SGD = {"lr": 0.2, "momentum": 0.5}


def get_wrapper_arguments(case):
    return case.wrappers[0][1]


def build_plateau_reference(case):
    import optax

    plateau = optax.contrib.reduce_on_plateau(**get_wrapper_arguments(case))
    return optax.chain(optax.sgd(case.arguments["lr"], case.arguments["momentum"]), plateau)


def build_sgd_reference(params, case):
    import torch

    optimizer = torch.optim.SGD(params.values(), **case.arguments)
    optimizer.param_groups[0].update(get_wrapper_arguments(case), norms=[])
    return optimizer


def step_with_hypergradient(optimizer, closure, inputs):
    """The paper's update of the rate, around PyTorch's SGD, whose direction is its buffer."""
    (group,) = optimizer.param_groups
    for param in group["params"]:
        if (direction := optimizer.state[param].get("momentum_buffer")) is not None:
            group["lr"] += group.get("hypergrad_lr", 1e-6) * float((param.grad * direction).sum())
    optimizer.step()


def step_with_autoclip(optimizer, closure, inputs):
    """NumPy's percentile and PyTorch's clipping, which the authors use."""
    import torch

    (group,) = optimizer.param_groups
    group["norms"].append(float(torch.nn.utils.get_total_norm([x.grad for x in group["params"]])))
    history = group["norms"][-group.get("history_size", 1000) :]
    max_norm = np.percentile(history, group.get("clip_percentile", 10))
    torch.nn.utils.clip_grad_norm_(group["params"], max_norm)
    optimizer.step()


def build_layer_decay_reference(params, case):
    import torch
    from timm.optim import param_groups_layer_decay

    class Model:
        def named_parameters(self):
            return params.items()

        def group_matcher(self, coarse):
            return {"stem": r"^embed", "blocks": r"^blocks\.(\d+)"}

    groups = param_groups_layer_decay(Model(), weight_decay=0, **get_wrapper_arguments(case))
    groups = [group | {"lr": case.arguments["lr"] * group["lr_scale"]} for group in groups]
    return torch.optim.SGD(groups, **case.arguments)


def make_sgd_cases(wrapper, reference, *argument_sets):
    return make_wrapper_cases(
        wrapper, "sgd", SGD, reference, *argument_sets, parameter_names=PARAMETER_NAMES
    )


CASES = [
    *make_sgd_cases(
        "reduce_on_plateau",
        optax_peer(build_plateau_reference),
        {"factor": 0.5, "patience": 1, "rtol": 0.3, "atol": 0.5, "cooldown": 2, "min_scale": 0.1},
        {"patience": 2, "accumulation_size": 3},
    ),
    *make_sgd_cases(
        "hypergradient",
        torch_peer(build_sgd_reference, step=step_with_hypergradient),
        {"hypergrad_lr": 0.01},
    ),
    *make_sgd_cases(
        "autoclip",
        torch_peer(build_sgd_reference, step=step_with_autoclip),
        {"clip_percentile": 40, "history_size": 6},
    ),
    *make_wrapper_cases(
        "layerwise_decay",
        "sgd",
        SGD,
        torch_peer(build_layer_decay_reference, "timm"),
        {"layer_decay": 0.5, "min_scale": 0.2},
        shapes={"embed": (3, 2), "blocks.0.w": (2, 2), "blocks.1.w": (2, 2), "head": (3, 2)},
    ),
]
TRAITS = {"autoclip": RuleTraits(constant_arguments=("history_size",))}
SAMPLED_RULES = ["autoclip", "layerwise_decay", "hypergradient"]
