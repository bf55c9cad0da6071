"""All backends agree on random rules and shapes, with and without optimization passes.

OPTDSL_PROPERTY_SEEDS=200:400 tries other seeds.
"""

import functools
import os
import warnings

import numpy as np
import pytest

import optdsl
from optdsl.backends import base
from optdsl.passes.pipeline import PassOptions
from tests.property.random_rules import RuleGenerator
from tests.support.backend_configs import BACKENDS, TORCH, to_numpy

SEEDS = range(*map(int, os.environ.get("OPTDSL_PROPERTY_SEEDS", "0:12").split(":")))


def run_updates(rules, shapes, config):
    random = np.random.default_rng(0)

    def make_random_tree():
        return {
            f"p{index}": random.uniform(-1, 1, shape).astype(np.float32)
            for index, shape in enumerate(shapes)
        }

    optimizer = rules.rule(backend=config.backend, seed=0)
    step, params = config.make_step_function(optimizer), make_random_tree()
    for step_index, loss in enumerate([0.7, -0.4, 0.2, 0.9]):
        grads = make_random_tree()
        if step_index == 1:
            # Leaves one parameter a step behind the others in its group.
            del grads["p3"]
        params = step(params, grads, loss=np.float32(loss), hessian=make_random_tree())
    state_dict = optimizer.state_dict()
    del state_dict["checksums"]
    return params | to_numpy(state_dict)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("configs", [BACKENDS, [BACKENDS[0], TORCH]], ids=["mlx", "torch"])
def test_backends_agree_on_random_rule(seed, configs, monkeypatch):
    generator = RuleGenerator(seed)
    source, shapes = generator.generate_rule(), generator.generate_shapes()
    print(source, shapes)
    with warnings.catch_warnings(action="ignore", category=optdsl.OptdslWarning):
        rules = optdsl.loads(source)
    reference = None
    for optimize in (False, True):
        monkeypatch.setattr(base, "PassOptions", functools.partial(PassOptions, optimize))
        for config in configs:
            actual = run_updates(rules, shapes, config)
            reference = reference or actual
            assert actual.keys() == reference.keys()
            for name, expected in reference.items():
                assert np.isfinite(expected).all()
                description = f"{name} on {config}, {optimize=}"
                np.testing.assert_allclose(
                    actual[name], expected, 2e-4, 2e-4, err_msg=description, strict=True
                )
