"""Parts of the rules that estimate their own rate, which no recording reaches."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from scipy import special

from optdsl import std


def test_alig_step_matches_formula():
    param = np.zeros(2)
    std.alig(eps=5, backend="numpy").update(param, np.array([3.0, 4.0]), loss=6.0)
    np.testing.assert_allclose(param, -6 / (25 + 5) * np.array([3, 4]))


def test_trac_scale_matches_erfi_over_its_range():
    # With a constant gradient, the argument of erfi grows until the scale is of order 1.
    optimizer = std.trac(std.sgd(1, backend="numpy"), num_betas=2, s_prev=1e-12, eps=1e-30)
    param, arguments = np.zeros(1), []
    for _ in range(90):
        optimizer.update(param, np.ones(1))
        state = {key.rpartition("/")[2]: x for key, x in optimizer.state_dict().items()}
        if state["v"].all():
            x = state["sigma"] / np.sqrt(2 * state["v"])
            expected = 1e-12 * special.erfi(x).sum() / special.erfi(0.5**0.5)
            assert state["scale"] == pytest.approx(expected, rel=1e-9, abs=0)
            arguments.append(x.max())
    assert min(arguments) < 1 and max(arguments) > 5


@pytest.mark.parametrize("name", ["mechanic", "trac"])
def test_default_scale_grows_although_rounding_hides_first_steps(name):
    target = np.linspace(2, 3, 8)
    optimizer, param = std[name](std.adam(1, backend="numpy"), seed=0), np.ones(8, bfloat16)
    for _ in range(120):
        optimizer.update(param, (param - target).astype(bfloat16))
    assert np.abs(param - target).mean() < 0.3
