"""Checks of DDP and FSDP2 that each rank runs, against one process that has the whole batch."""

import io

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from optdsl import std
from optdsl.torch import Optimizer
from tests.backends.torch.rules import assert_trees_close
from tests.backends.torch.tensor_scenarios import get_mesh
from tests.support.backend_configs import to_numpy
from tests.support.programs import build_optimizer

RULES = {
    "clipped": lambda **options: std.clipped(std.adamw(lr=0.01), max_norm=0.05, **options),
    "muon": lambda **options: std.muon_adamw(lr=0.01, **options),
    "int8": lambda **options: std.adamw(lr=0.01, state_dtype="int8", **options),
    "prodigy": lambda **options: std.prodigy(**options),
}


def create_model(wrapper=None, dtype=torch.float32):
    """On two ranks, the weights have even, uneven and empty shards."""
    torch.manual_seed(0)
    layers = [nn.Embedding(64, 64), nn.Linear(64, 65), nn.Tanh(), nn.Linear(65, 1)]
    model = nn.Sequential(*layers).to(dtype)
    if wrapper == "fsdp":
        for module in (model[0], model[1], model):
            fully_shard(module, mesh=get_mesh())
    return nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else model


def train_model(model, optimizer, steps, is_distributed=True):
    """Return the whole weights. Each rank computes the loss of its part of the batch."""
    for step in steps:
        tokens = torch.randint(64, (32,), generator=torch.Generator().manual_seed(step))
        if is_distributed:
            tokens = tokens.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
        optimizer.zero_grad()
        (model(tokens)[:, 0] - tokens % 3).square().mean().backward()
        optimizer.step()
    return to_numpy({str(index): x for index, x in enumerate(model.parameters())})


def check_training(wrapper, rule):
    model, reference = create_model(wrapper), create_model()
    optimizer = Optimizer(model, RULES[rule]())
    actual = train_model(model, optimizer, range(3))
    reference_optimizer = Optimizer(reference, RULES[rule](backend="numpy"))
    assert_trees_close(actual, train_model(reference, reference_optimizer, range(3), False), 2e-5)
    for parameter in model.parameters() if wrapper == "fsdp" else ():
        states = [x for x in optimizer.state[parameter].values() if x.ndim]
        assert states
        assert all(x.to_local().shape == parameter.to_local().shape for x in states)


def check_identical_replicas():
    """The ranks seed their generators differently, and the rule samples and rounds randomly."""
    model = create_model("ddp", torch.bfloat16)
    torch.manual_seed(torch.distributed.get_rank())
    optimizer = Optimizer(model, build_optimizer("param -= lr * (grad + normal()) / 64"))
    replicas = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(replicas, train_model(model, optimizer, range(2)))
    assert_trees_close(*replicas)
    assert (replicas[0]["1"] != to_numpy(create_model(None, torch.bfloat16)[1].weight)).any()


def check_resume(method, rule):
    def create_run(wrapper="fsdp"):
        model = create_model(wrapper)
        return model, Optimizer(model, RULES[rule](backend="torch"))

    model, optimizer = create_run()
    train_model(model, optimizer, range(2))
    is_distributed = method != "unsharded"
    new_model, new_optimizer = create_run("fsdp" if is_distributed else None)
    if method == "state_dict":
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        weights, state_dict = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        new_model.load_state_dict(weights)
        new_optimizer.load_state_dict(state_dict)
    else:
        options = StateDictOptions(full_state_dict=method == "full")
        loaded = dict(enumerate(get_state_dict(model, optimizer, options=options)))
        if method != "full":
            dcp.save(loaded, checkpoint_id=f"{method}_{rule}")
            loaded = dict(enumerate(get_state_dict(new_model, new_optimizer)))
            dcp.load(loaded, checkpoint_id=f"{method}_{rule}")
        weights, state_dict = loaded.values()
        set_state_dict(
            new_model,
            new_optimizer,
            model_state_dict=weights,
            optim_state_dict=state_dict,
            options=options,
        )
    expected = train_model(model, optimizer, range(2, 4))
    actual = train_model(new_model, new_optimizer, range(2, 4), is_distributed)
    assert_trees_close(actual, expected, 0 if is_distributed else 2e-5)
    states = [x for x in new_optimizer.state[new_model[0].weight].values() if x.numel() > 1]
    assert {isinstance(x, DTensor) for x in states} == {is_distributed}
