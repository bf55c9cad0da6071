"""Exports of random rules agree with the `numpy` backend."""

import numpy as np
import pytest

from tests.inspection.torch_export.exported import ExportedRun, load_rules
from tests.property.random_rules import RuleGenerator

SEEDS = [
    pytest.param(x, marks=[pytest.mark.exhaustive] * (x not in (0, 1, 5, 7))) for x in range(60)
]


@pytest.mark.parametrize("seed", SEEDS)
def test_export_agrees_on_random_rule(seed):
    generator, random = RuleGenerator(seed), np.random.default_rng(0)
    source, shapes = generator.generate_rule(), generator.generate_shapes()

    def make_random_tree():
        return {f"p{i}": np.array(random.uniform(-1, 1, shape)) for i, shape in enumerate(shapes)}

    rule, params = load_rules(source).rule, make_random_tree()
    run, reference = ExportedRun(rule(seed=0), params), rule(backend="numpy", seed=0)
    print(source, shapes, run.module.source)
    for index, loss in enumerate([0.7, -0.4, 0.2, 0.9]):
        grads, hessian = make_random_tree(), make_random_tree()
        if index == 1:
            del grads["p3"]
        reference.update(params, grads, loss=loss, hessian=hessian)
        actual = run.run_step(grads, loss=loss, hessian=hessian)
        for name, expected in params.items():
            np.testing.assert_allclose(actual[name], expected, 1e-7, 1e-7, equal_nan=False)
