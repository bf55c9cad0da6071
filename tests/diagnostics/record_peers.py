"""Records the public names, signatures and schedule values of PyTorch and optax in `peers.json`.

Run it with both installed: `python -m tests.diagnostics.record_peers`.
"""

import inspect
import json
from pathlib import Path

from optdsl.diagnostics.peers.rules import EQUIVALENT_CALLS

RECORDING_PATH = Path(__file__).with_name("peers.json")
STEPS = range(0, 20, 3)
ARGUMENT_VALUES = {
    **{"lr": 0.5, "max_lr": 0.5, "init": 0.5, "init_value": 0.25, "peak_value": 0.5},
    **{"end": 0.1, "end_value": 0.1, "eta_min": 0.1, "alpha": 0.2, "power": 2},
    **{"gamma": 0.8, "decay_rate": 0.8, "start_factor": 0.3, "end_factor": 0.9},
    **{"step_size": 4, "warmup_steps": 4, "T_0": 4, "T_mult": 2, "T_max": 20, "total_steps": 20},
    **dict.fromkeys(("steps", "decay_steps", "transition_steps", "total_iters"), 14),
}


def list_public_callables(*modules):
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if callable(value)
        and not name.startswith("_")
        and getattr(value, "__module__", "").partition(".")[0]
        in (module.__name__.partition(".")[0], "functools")
    }


def list_positional_names(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


def record_peers():
    import optax
    import torch

    torch_callables = list_public_callables(torch.optim, torch.nn.init)
    schedulers = list_public_callables(torch.optim.lr_scheduler, torch.optim.swa_utils)
    optax_names = list_public_callables(optax, optax.contrib, optax.schedules)
    schedules = {}
    for call, _ in EQUIVALENT_CALLS["PyTorch"]:
        if call.partition("(")[0] in schedulers:
            optimizer = torch.optim.SGD([torch.zeros(1)], ARGUMENT_VALUES["lr"])
            scheduler = eval(call, {**schedulers, **ARGUMENT_VALUES, "optimizer": optimizer})
            values = []
            for _ in range(STEPS[-1] + 1):
                values += scheduler.get_last_lr()
                optimizer.step()
                scheduler.step()
            schedules[call] = [values[step] for step in STEPS]
    for call, _ in EQUIVALENT_CALLS["optax"]:
        if hasattr(optax.schedules, call.partition("(")[0]):
            schedule = eval(call, {**vars(optax.schedules), **ARGUMENT_VALUES})
            schedules[call] = [float(schedule(step)) for step in STEPS]
    return {
        "versions": {"torch": torch.__version__, "optax": optax.__version__},
        "names": sorted({*torch_callables, *schedulers, *optax_names}),
        "torch_signatures": {
            name: list_positional_names(function)[1:]
            for name, function in torch_callables.items()
            if name != "Tensor"
        },
        "schedules": schedules,
    }


if __name__ == "__main__":
    sections = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in record_peers().items())
    RECORDING_PATH.write_text("{\n" + ",\n".join(sections) + "\n}\n")
