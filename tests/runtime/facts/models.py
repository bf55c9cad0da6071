"""Small MLX modules with the attributes of mlx-lm's layers, and a rule that reports its facts."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_map

import optdsl

RULES = optdsl.loads("""
transform report_batch_axes(_g):
    return batch_axes

transform report_role(_g):
    return 1 if role == "embedding" else 2 if role == "head" else 0

transform report_layer(_g):
    return 100 * layer_count + layer_index

optimizer add_facts(lr = 1):
    param += lr * (batch_axes + 10 * report_role(grad) + 100 * layer_count)

optimizer layer_decay(lr = 1, decay = 0.5):
    param -= lr * decay^(layer_count - layer_index) * grad
""")
ROLE_NAMES = ("hidden", "embedding", "head")


class MultiLinear(nn.Module):
    def __init__(self, matrix_count, output_count, input_count, has_bias=False):
        super().__init__()
        self.weight = mx.zeros((matrix_count, output_count, input_count))
        if has_bias:
            self.bias = mx.zeros((matrix_count, output_count))

    def to_quantized(self):
        raise NotImplementedError


class SwitchLinear(MultiLinear):
    @property
    def num_experts(self):
        return self.weight.shape[0]


class LoRASwitchLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.num_experts = SwitchLinear(2, 4, 3), 2
        self.lora_a, self.lora_b = mx.zeros((2, 1, 3)), mx.zeros((2, 4, 1))


class Container(nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


def create_model():
    """Return a model whose names and shapes alone give the wrong roles and batch axes."""
    layers = [Container(experts=SwitchLinear(2, 4, 3), mixer=nn.Conv1d(3, 2, 4)) for _ in range(2)]
    model = Container(table=nn.Embedding(7, 3), layers=layers, logits=nn.Linear(3, 7))
    model.update(create_gradients(model, seed=0))
    return model


def create_gradients(model, seed=1):
    random = np.random.default_rng(seed)
    return tree_map(lambda x: mx.array(random.normal(size=x.shape), mx.float32), model.parameters())


def flatten_arrays(tree):
    return {name: np.array(array) for name, array in tree_flatten(tree)}


def report_facts(rule_name, model, **options):
    """Return the value of one of the `report_` transforms for each floating-point parameter."""
    weights = model.parameters() if isinstance(model, nn.Module) else model
    grads = tree_map(lambda x: x if "float" in str(x.dtype) else None, weights)
    results, _ = RULES[rule_name](backend="numpy", **options).transform(grads, params=model)
    return {name: int(x.flatten()[0].item()) for name, x in tree_flatten(results) if x is not None}


def report_roles(model, **options):
    results = report_facts("report_role", model, **options)
    return {name: ROLE_NAMES[index] for name, index in results.items()}
