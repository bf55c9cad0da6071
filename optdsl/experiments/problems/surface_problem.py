"""Minimize a function of two variables and record the trajectory."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from optdsl.api.optimizer import Optimizer
from optdsl.arrays.lookup import load_adapter
from optdsl.arrays.protocol import Array, ArrayLibrary
from optdsl.experiments.problems.base import SOLVED_LOSS, Problem, RunResult
from optdsl.experiments.problems.surfaces import Surface
from optdsl.experiments.training import has_evaluation_weights, train_model

# In float64, a steadily growing loss could take thousands of steps to overflow.
_DIVERGED_LOSS = 1e12
_START_JITTER = 0.05

type _Model = dict[str, Array]


@dataclass
class _Noise:
    """A linear term of the loss for one step, which is 0 where the step starts."""

    slope: Array
    origin: Array = None


@dataclass(frozen=True)
class SurfaceTask:
    surface: Surface
    noise: float
    library: ArrayLibrary = "numpy"

    @property
    def steps(self) -> int:
        return self.surface.step_count

    @property
    def title(self) -> str:
        return self.surface.title + (f", with gradient noise {self.noise:g}" if self.noise else "")

    def _make_array(self, values: Any) -> Array:
        return load_adapter(self.library).module.array(values)

    def get_start(self, seed: int) -> np.ndarray:
        # Without jitter or noise, every seed would produce the same run.
        jitter = _START_JITTER * np.random.default_rng(seed).uniform(-1, 1, 2) * (seed != 0)
        start: np.ndarray = np.array(self.surface.start) * (1 + jitter)
        return start

    def build_model(self, seed: int) -> _Model:
        return {"point": self._make_array(self.get_start(seed))}

    def sample_batch(self, rng: np.random.Generator) -> _Noise | None:
        return _Noise(self._make_array(self.noise * rng.normal(size=2))) if self.noise else None

    def compute_loss_and_gradients(self, model: _Model, noise: _Noise | None) -> tuple[Any, _Model]:
        # MLX can differentiate the gradient only if it is computed from MLX's own arrays.
        point = model["point"]
        x, y = point[0], point[1]
        loss, gradient = self.surface.loss(x, y), self._make_array(self.surface.gradient(x, y))
        if noise:
            if noise.origin is None:
                noise.origin = self._make_array(point)
            loss += (noise.slope * (point - noise.origin)).sum()
            gradient += noise.slope
        return loss, {"point": gradient}

    def compute_hessian(self, model: _Model, noise: _Noise | None) -> _Model:
        diagonal = self.surface.hessian_diagonal(*np.array(model["point"], np.float64))
        return {"point": self._make_array(np.array(diagonal, np.float64))}

    def evaluate_model(self, model: _Model) -> Any:
        return self.surface.loss(*model["point"])


class SurfaceProblem(Problem):
    """Descent on `surface`, with gradient noise of standard deviation `noise`."""

    min_loss = SOLVED_LOSS

    def __init__(self, surface: Surface, step_count: int | None = None, noise: float = 0) -> None:
        self.surface, self._task = surface, SurfaceTask(surface, noise)
        super().__init__(self._task, step_count)
        # With noise, the loss of a single step has too much variance to rank by.
        self._metric_window = math.ceil(self.step_count / 10) if noise else 1
        self.metric_name = "mean loss, last tenth" if noise else "final loss"
        # For two elements, compiling a kernel takes longer than the whole run.
        self.default_options = {"backend": "numpy"}

    def select_definition(self, optimizer: Optimizer) -> SurfaceTask:
        uses_mlx = optimizer.options.backend in ("mlx", "metal", "cuda")
        return replace(self._task, library="mlx") if uses_mlx else self._task

    def run_optimizer(self, optimizer: Optimizer, seed: int) -> RunResult:
        task, converts_weights = (
            self.select_definition(optimizer),
            has_evaluation_weights(optimizer),
        )
        model, trajectory = task.build_model(seed), [task.get_start(seed)]
        losses = [self.surface.loss(*trajectory[0])]

        def record_point(_: object) -> bool:
            weights = optimizer.evaluation_parameters(model) if converts_weights else model
            trajectory.append(point := np.array(weights["point"], np.float64))
            losses.append(self.surface.loss(point[0], point[1]))
            return not losses[-1] < _DIVERGED_LOSS

        result = train_model(task, model, optimizer, self.step_count, seed, record_point)
        loss = math.inf if result.diverged else float(np.mean(losses[-self._metric_window :]))
        unsolved_steps = np.flatnonzero(np.array(losses) >= SOLVED_LOSS)
        solved_step = int(unsolved_steps[-1]) + 1 if max(loss, losses[-1]) < SOLVED_LOSS else None
        path = np.array(trajectory)
        return RunResult(seed, np.array(losses), loss, path, solved_step, metrics=result.metrics)
