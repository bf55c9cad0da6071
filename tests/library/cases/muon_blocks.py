"""Muon on blocks and on stacked matrices, against PyTorch's Muon on separate weights."""

from tests.library.peers import torch_peer
from tests.library.problem import ComparisonCase


def build_separate_muon(params, case):
    import torch

    arguments = dict(case.arguments)
    block_count = arguments.pop("blocks", 1)

    def split_matrices(tensor):
        matrices = tensor.unbind() if tensor.ndim == 3 else [tensor]
        return [block for matrix in matrices for block in matrix.chunk(block_count)]

    def assign_gradients(*_):
        gradients = (block for x in params.values() for block in split_matrices(x.grad))
        for view, gradient in zip(views, gradients, strict=True):
            view.grad = gradient

    # Each view shares its memory with the weight that it is a part of.
    views = [view for x in params.values() for view in split_matrices(x.detach())]
    optimizer = torch.optim.Muon(views, **arguments)
    optimizer.register_step_pre_hook(assign_gradients)
    return optimizer


PEER = torch_peer(build_separate_muon, step=lambda optimizer, *_: optimizer.step())
CASES = [
    ComparisonCase("muon", {"lr": 0.05, "blocks": 3}, PEER, shapes={"qkv": (12, 3)}),
    ComparisonCase("muon_adamw", {"lr": 0.05, "blocks": 4}, PEER, shapes={"heads": (8, 5)}),
    ComparisonCase(
        "muon",
        {"lr": 0.05, "blocks": 2},
        PEER,
        shapes={"experts": (3, 4, 5)},
        options={"batch_axes": 1},
    ),
]
