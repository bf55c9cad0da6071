import numpy as np
import pytest

from optdsl.experiments.problems.surfaces import SURFACES


@pytest.mark.parametrize("name", SURFACES)
def test_surface_derivatives_match_finite_differences(name):
    surface, h = SURFACES[name], 1e-4
    for point in np.random.default_rng(0).uniform(-2, 2, (20, 2)):
        forward, backward = (surface.loss(*(point + sign * h * np.eye(2)).T) for sign in (1, -1))
        gradient, hessian_diagonal = (
            (forward - backward) / (2 * h),
            (forward - 2 * surface.loss(*point) + backward) / h**2,
        )
        np.testing.assert_allclose(surface.gradient(*point), gradient, rtol=1e-6, atol=1e-5)
        np.testing.assert_allclose(
            surface.hessian_diagonal(*point), hessian_diagonal, rtol=1e-5, atol=1e-4
        )


@pytest.mark.parametrize("name", SURFACES)
def test_surface_minima_have_zero_loss(name):
    surface = SURFACES[name]
    assert {surface.loss(*point) for point in surface.minima} == {0}
