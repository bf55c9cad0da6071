"""Finds the rates at which a rule converges on a quadratic, for the `stability` command."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from optdsl.diagnostics.errors import Error
from optdsl.experiments.search.arguments import get_argument
from optdsl.experiments.search.ranges import ArgumentRange, Scale, infer_range
from optdsl.inspection.stability.radius import compute_spectral_radii
from optdsl.runtime.settings.hyperparameters import Hyperparameters

_SCAN_RATES = np.geomspace(1e-30, 1e10, 81)
_REFINEMENT_COUNT, _REFINEMENT_POINTS = 7, 17
# A mode that neither grows nor shrinks has the radius 1, up to rounding.
MAX_STABLE_RADIUS = 1 + 1e-9
_MOMENTUM_NAMES = ("momentum", "beta1", "beta")


@dataclass(frozen=True)
class RateSummary:
    """For one value of the second argument. The rates are NaN if none converges."""

    value: float | None
    max_rate: float
    """The end of the first interval of stable rates. Infinite if every larger rate is stable."""
    best_rate: float
    best_radius: float


@dataclass(frozen=True)
class StabilityStudy:
    hyperparameters: Hyperparameters
    rate_name: str
    curvature: float
    step: int | None
    name: str | None = None
    """The second argument."""
    value_range: ArgumentRange | None = None

    def select_argument(
        self, name: str | None, bounds: tuple[float, float] | None, scale: Scale | None
    ) -> "StabilityStudy":
        """Return a study that also varies `name`, which defaults to a momentum if there is one."""
        other_names = self.hyperparameters.aliases.keys() - {self.rate_name}
        if not (name := name or next(filter(other_names.__contains__, _MOMENTUM_NAMES), None)):
            return self
        if self.hyperparameters.resolve_key(name) == self.hyperparameters.resolve_key(
            self.rate_name
        ):
            raise Error(f"`{name}` is the rate, which always varies; expected another argument")
        value_range = infer_range(self.hyperparameters, name, bounds, scale)
        if value_range.scale == "complement" and not scale:
            value_range = replace(value_range, scale="linear")
        return replace(self, name=name, value_range=value_range)

    def get_value(self, name: str) -> float | None:
        key = self.hyperparameters.resolve_key(name)
        is_scheduled = callable(self.hyperparameters.values.get(key))
        return None if is_scheduled else get_argument(self.hyperparameters, key)

    def compute_radii(
        self, rates: ArrayLike, values: ArrayLike | None = None, curvatures: ArrayLike | None = None
    ) -> np.ndarray:
        arguments: Mapping[str, ArrayLike] = {self.rate_name: rates}
        if self.name and values is not None:
            arguments = {**arguments, self.name: values}
        overrides = {self.hyperparameters.resolve_key(name): x for name, x in arguments.items()}
        curvatures = self.curvature if curvatures is None else curvatures
        return compute_spectral_radii(self.hyperparameters, curvatures, overrides, self.step)

    def depends_on_epsilon(self, rate: float) -> bool:
        """Return whether the rule has an argument `eps` that changes the radius at this `rate`."""
        if "eps" not in self.hyperparameters.aliases or self.rate_name == "eps":
            return False
        if not (epsilon := self.get_value("eps")):
            return False
        radii = replace(self, name="eps").compute_radii(rate, [epsilon, 2 * epsilon])
        return bool(abs(radii[0] - radii[1]) > 1e-3 * abs(1 - radii[0]))

    def summarize_rates(self, values: list[float] | None = None) -> list[RateSummary]:
        """Return a summary for each of the second argument's `values`, or for the rule as it is."""
        column = None if values is None else np.array(values)[:, None]
        labels: Sequence[float | None] = [None] if values is None else [*values]
        rows = np.arange(len(labels))
        scan = np.broadcast_to(_SCAN_RATES, (len(rows), _SCAN_RATES.size))
        scanned = np.nan_to_num(self.compute_radii(scan, column), nan=np.inf, posinf=np.inf)
        # The rule may reject small rates, and at the smallest nothing moves.
        has_converged = np.maximum.accumulate(scanned < 1 - 1e-9, axis=1)
        is_beyond = has_converged & (scanned > MAX_STABLE_RADIUS)
        ends = is_beyond.argmax(1)
        low, high = scan[rows, ends - 1], scan[rows, ends]
        for _ in range(_REFINEMENT_COUNT):
            rates = np.geomspace(low, high, _REFINEMENT_POINTS, axis=1)
            is_unstable = ~(self.compute_radii(rates, column) <= MAX_STABLE_RADIUS)
            first = np.maximum(is_unstable.argmax(1), 1)
            low, high = rates[rows, first - 1], rates[rows, first]
        max_rates = np.where(is_beyond.any(1), low, np.inf)
        best_rates, best_radii = self._find_best_rates(np.minimum(max_rates, scan[:, -1]), column)
        return [
            RateSummary(value, *(map(float, results) if has_converged[row, -1] else [math.nan] * 3))
            for row, value, *results in zip(
                rows, labels, max_rates, best_rates, best_radii, strict=True
            )
        ]

    def _find_best_rates(
        self, max_rates: np.ndarray, column: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of rates with equal radii, as momentum has over a wide interval, take the smallest."""
        low, high, rows = max_rates * 1e-12, max_rates, np.arange(len(max_rates))
        for _ in range(_REFINEMENT_COUNT + 2):
            rates = np.geomspace(low, high, _REFINEMENT_POINTS, axis=1)
            radii = np.nan_to_num(self.compute_radii(rates, column), nan=np.inf)
            best = (radii <= radii.min(1, keepdims=True) + 1e-12).argmax(1)
            neighbors = np.clip([best - 1, best + 1], 0, _REFINEMENT_POINTS - 1)
            low, high = rates[rows, neighbors]
        return rates[rows, best], radii[rows, best]
