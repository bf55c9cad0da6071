"""The references that a case can name. Their packages are imported only to record.

Each runs in float64 with its own defaults. It receives the case's arguments, with `beta1` and
`beta2` joined into `betas` and so on, `rename` applied, and `fixed` added.
"""

import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.library.problem import run_descent


@dataclass(frozen=True)
class Peer:
    """Any reference. `run_case(case)` returns the result of `run_descent`."""

    label: str
    run_case: Callable

    def __str__(self):
        return self.label


def _import_adapter(name):
    return importlib.import_module(f"tests.library.references.{name}_adapter")


def torch_peer(build, label="torch", *, step=None, flatten=False, create_graph=False):
    """Return a peer for any PyTorch optimizer.

    `build(params, case)` returns an optimizer or a list of them, for a dictionary of tensors.
    `step(optimizer, closure, inputs)` replaces `optimizer.step(closure)`. The gradients are set
    before it is called, and `closure()` sets them again and returns the loss. `flatten` gives the
    peer each kernel as a matrix of its first axis by the others. `create_graph` makes the
    gradients differentiable.
    """

    def run_case(case):
        return _import_adapter("torch").run_case(case, build, step, flatten, create_graph)

    return Peer(label, run_case)


def step_without_closure(optimizer, closure, inputs):
    optimizer.step()


def _make_class_peer(label, load_class, name=None, *, rename=None, fixed=None, group=None, **run):
    """`group` adds entries to the one parameter group. `run` has the options of `torch_peer`."""

    def build_optimizer(params, case):
        reference = load_class(name or case.rule)
        arguments = {(rename or {}).get(key, key): x for key, x in case.arguments.items()}
        tensors = list(params.values())
        return reference(
            [{"params": tensors, **group}] if group else tensors,
            **join_tuple_arguments(reference, (fixed or {}) | arguments),
        )

    return torch_peer(build_optimizer, label, **run)


def join_tuple_arguments(reference, arguments):
    """Join `beta1` and `beta2` into `betas`, and so on, as the class `reference` expects."""
    return _import_adapter("torch").join_tuple_arguments(reference, arguments)


def _load_heavyball_class(name):
    importlib.import_module("heavyball.utils").compile_mode = None
    return pkgutil.resolve_name(f"heavyball:{name}")


def _load_emerging_class(name):
    for package in ("orthogonalized_optimizers", "scalar_optimizers", "soap"):
        importlib.import_module(f"emerging_optimizers.{package}")
    return pkgutil.resolve_name("emerging_optimizers.registry:get_optimizer_cls")(name)


def _make_loader(function_path):
    return lambda name: pkgutil.resolve_name(function_path)(name)


# Each takes the arguments of `_make_class_peer`. A registry name defaults to the rule's name.
pytorch_optimizer_peer = functools.partial(
    _make_class_peer, "pytorch_optimizer", _make_loader("pytorch_optimizer:load_optimizer")
)
timm_peer = functools.partial(
    _make_class_peer, "timm", _make_loader("timm.optim:get_optimizer_class")
)
emerging_peer = functools.partial(
    _make_class_peer, "emerging_optimizers", _load_emerging_class, step=step_without_closure
)
heavyball_peer = functools.partial(_make_class_peer, "heavyball", _load_heavyball_class)


def class_peer(path, **options):
    """Return a peer for the PyTorch optimizer at `path`, such as "galore_torch:GaLoreAdamW"."""
    return _make_class_peer(path.split(":")[0].split(".")[0], pkgutil.resolve_name, path, **options)


def optax_peer(source, *, rename=None, fixed=None):
    """Return a peer for a name in optax, such as "contrib.cocob", or for `source(case)`.

    `lr` becomes `learning_rate`, and `beta1` becomes `b1` or part of `betas`. The update receives
    `value`, `grad` and `value_fn`.
    """

    def run_case(case):
        return _import_adapter("optax").run_case(case, source, rename or {}, fixed or {})

    return Peer("optax", run_case)


def formula_peer(update):
    """Return a peer for `update(state, w, g, t, **arguments)`, which returns the new weight.

    `state` is one parameter's dictionary, whose missing values are 0, and `t` starts at 1.
    """

    def run_case(case):
        states = defaultdict(lambda: defaultdict(float))

        def run_step(params, grads, inputs, t):
            arguments = {name: x(t) if callable(x) else x for name, x in case.arguments.items()}
            return {
                name: np.array(update(states[name], params[name], grads[name], t + 1, **arguments))
                for name in params
            }

        return run_descent(case, run_step)

    return Peer("formula", run_case)
