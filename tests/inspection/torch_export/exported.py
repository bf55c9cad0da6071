"""Exports an optimizer, imports the result, and runs it on trees of NumPy arrays."""

import types
import warnings
import zlib

import numpy as np
import pytest

import optdsl
from optdsl.backends.python.prelude import any_arrays
from optdsl.inspection.torch_export.module import emit_torch_module
from optdsl.runtime.parameters import derive_random_key
from optdsl.runtime.settings.options import Options

torch = pytest.importorskip("torch")


def load_rules(source):
    with warnings.catch_warnings(action="ignore", category=optdsl.OptdslWarning):
        return optdsl.loads(source)


def export_source(instance):
    return emit_torch_module(instance.hyperparameters, getattr(instance, "options", Options()))


def import_export(instance):
    module = types.ModuleType("exported")
    module.source = export_source(instance)
    exec(compile(module.source, "exported.py", "exec"), vars(module))
    return module


def get_optimizer_class(module):
    classes = (x for x in vars(module).values() if isinstance(x, type))
    return next(x for x in classes if issubclass(x, torch.optim.Optimizer))


def export_class(optimizer):
    return get_optimizer_class(import_export(optimizer))


class ExportedRun:
    """An exported optimizer whose random samples are those of optdsl's own generator."""

    def __init__(self, optimizer, params):
        self.module = import_export(optimizer)
        self.module.sample_random = self.sample_random
        self.tensors = {name: torch.tensor(x, requires_grad=True) for name, x in params.items()}
        self.optimizer = get_optimizer_class(self.module)(list(self.tensors.items()))

    def sample_random(self, distribution, key, shape, like):
        seed, index, label, count = key
        random_key = np.array(derive_random_key(seed, list(self.tensors)[index]), np.uint32)
        arguments = random_key, zlib.crc32(label.encode()), count, tuple(shape)
        with np.errstate(over="ignore"):
            if distribution == "normal":
                sample = any_arrays.sample_normal(*arguments, like.numpy().dtype)
            else:
                sample = any_arrays.sample_uniform(*arguments)
        return torch.tensor(np.array(sample), dtype=like.dtype)

    def get_params(self):
        return {name: x.detach().numpy().copy() for name, x in self.tensors.items()}

    def get_evaluation_params(self):
        if not hasattr(self.optimizer, "evaluation_parameters"):
            return self.get_params()
        weights = self.optimizer.evaluation_parameters()
        return {name: weights[x].numpy() for name, x in self.tensors.items()}

    def set_gradients(self, grads):
        for name, tensor in self.tensors.items():
            tensor.grad = torch.tensor(np.array(grads[name])) if name in grads else None

    def run_step(self, grads, closure=None, **inputs):
        self.set_gradients(grads)
        for name, value in inputs.items():
            if isinstance(value, dict):
                inputs[name] = {self.tensors[key]: torch.tensor(x) for key, x in value.items()}
        self.optimizer.step(closure, **inputs)
        return self.get_params()
