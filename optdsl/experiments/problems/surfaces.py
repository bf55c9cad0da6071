"""Test functions of two variables, with their derivatives. The minimum value of each is 0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

type Vector2 = tuple[float, float]


@dataclass(frozen=True)
class Surface:
    title: str
    loss: Callable[[Any, Any], Any]
    """Accepts scalars or arrays."""
    gradient: Callable[[float, float], Vector2]
    hessian_diagonal: Callable[[float, float], Vector2]
    start: Vector2
    minima: tuple[Vector2, ...]
    viewport: tuple[Vector2, Vector2]
    """The ranges of x and y that a plot shows."""
    step_count: int


# Each (k, c) is the residual c - x + x * y^k.
_BEALE_TERMS = ((1, 1.5), (2, 2.25), (3, 2.625))


def _compute_beale_loss(x: Any, y: Any) -> Any:
    return sum((c - x + x * y**k) ** 2 for k, c in _BEALE_TERMS)


def _compute_beale_gradient(x: float, y: float) -> Vector2:
    residuals = [(k, c - x + x * y**k) for k, c in _BEALE_TERMS]
    return (
        sum(2 * r * (y**k - 1) for k, r in residuals),
        sum(2 * r * k * x * y ** (k - 1) for k, r in residuals),
    )


def _compute_beale_hessian_diagonal(x: float, y: float) -> Vector2:
    # `d2` is the residual's second derivative with respect to y.
    terms = zip(_BEALE_TERMS, (0, 2 * x, 6 * x * y), strict=True)
    return (
        sum(2 * (y**k - 1) ** 2 for k, _ in _BEALE_TERMS),
        sum(2 * (k * x * y ** (k - 1)) ** 2 + 2 * (c - x + x * y**k) * d2 for (k, c), d2 in terms),
    )


SURFACES = {
    "rosenbrock": Surface(
        title="Rosenbrock's valley, (1 − x)² + 100 (y − x²)²",
        loss=lambda x, y: (1 - x) ** 2 + 100 * (y - x**2) ** 2,
        gradient=lambda x, y: (2 * (x - 1) - 400 * x * (y - x**2), 200 * (y - x**2)),
        hessian_diagonal=lambda x, y: (2 - 400 * y + 1200 * x**2, 200),
        start=(-1.2, 2),
        minima=((1, 1),),
        viewport=((-2, 2), (-0.75, 2.75)),
        step_count=1000,
    ),
    "quadratic": Surface(
        title="An ill-conditioned quadratic, (x² + 50 y²) / 2",
        loss=lambda x, y: (x**2 + 50 * y**2) / 2,
        gradient=lambda x, y: (x, 50 * y),
        hessian_diagonal=lambda x, y: (1, 50),
        start=(-4, 1),
        minima=((0, 0),),
        viewport=((-4.5, 1.75), (-1.5, 1.5)),
        step_count=200,
    ),
    "saddle": Surface(
        title="A saddle between two wells, x² / 2 + (y² − 1)² / 4",
        loss=lambda x, y: x**2 / 2 + (y**2 - 1) ** 2 / 4,
        gradient=lambda x, y: (x, y**3 - y),
        hessian_diagonal=lambda x, y: (1, 3 * y**2 - 1),
        start=(-1.75, 1e-4),
        minima=((0, 1), (0, -1)),
        viewport=((-2, 1.5), (-1.6, 1.6)),
        step_count=300,
    ),
    "beale": Surface(
        title="Beale's function",
        loss=_compute_beale_loss,
        gradient=_compute_beale_gradient,
        hessian_diagonal=_compute_beale_hessian_diagonal,
        start=(1, 1.5),
        minima=((3, 0.5),),
        viewport=((-0.5, 4.25), (-1, 2)),
        step_count=500,
    ),
}
