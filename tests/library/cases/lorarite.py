"""LoRA-RITE against pytorch_optimizer, with PyTorch's AdamW for the other parameters."""

import importlib

from tests.library.declarations import RuleTraits, make_cases
from tests.library.peers import join_tuple_arguments, step_without_closure, torch_peer
from tests.library.problem import ComparisonCase

SHAPES = {"q.lora_a": (6, 2), "q.lora_b": (2, 5), "q.bias": (5,)}
TWO_PAIR_SHAPES = SHAPES | {"k.lora_a": (6, 2), "k.lora_b": (2, 3)}
REVERSED_SHAPES = {"lora_a": (2, 5), "lora_b": (5, 2)}
ARGUMENTS = {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 0.01, "weight_decay": 0.1}
ARGUMENTS |= {"relative_epsilon": True, "clip_unmagnified_grad": 3, "update_capping": 0.5}
ARGUMENTS |= {"update_skipping": 1.2, "apply_escape": True}


class ZeroStartCase(ComparisonCase):
    """Starts with `lora_b` = 0, as fine-tuning does."""

    def make_initial_params(self, *arguments, **keywords):
        params = super().make_initial_params(*arguments, **keywords)
        return {name: 0 * x if name.endswith("lora_b") else x for name, x in params.items()}


def build_optimizers(params, case):
    reference = importlib.import_module("pytorch_optimizer").LoRARite
    arguments = join_tuple_arguments(reference, case.arguments)
    axes = {} if case.shapes == REVERSED_SHAPES else {"lora_l_dim": -1, "lora_r_dim": 0}
    factors = [x for name, x in params.items() if "lora" in name]
    optimizers = [reference(factors, **arguments, **axes)]
    if others := [x for name, x in params.items() if "lora" not in name]:
        shared = {
            key: optimizers[0].defaults[key] for key in ("lr", "betas", "eps", "weight_decay")
        }
        optimizers.append(importlib.import_module("torch").optim.AdamW(others, **shared))
    return optimizers


PEER = torch_peer(build_optimizers, "pytorch_optimizer", step=step_without_closure)
CASES = [
    *make_cases("lorarite", PEER, ARGUMENTS, shapes=SHAPES),
    ZeroStartCase("lorarite", {"lr": 0.05, "update_skipping": 0}, PEER, shapes=TWO_PAIR_SHAPES),
    ComparisonCase(
        "lorarite", {"lr": 0.05, "clip_unmagnified_grad": 0}, PEER, shapes=REVERSED_SHAPES
    ),
]
TRAITS = {
    "lorarite": RuleTraits(
        # The problem's gradients are large enough to be skipped.
        arguments={"update_skipping": 0},
        exemptions={"infinite_weight": "Each factor's update decomposes the other factor."},
    )
}
