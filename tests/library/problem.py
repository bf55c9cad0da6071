"""The noisy quadratic problem on which the library is compared with reference implementations."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

STEP_COUNT = 20
CHECKED_STEPS = (1, 7, 20)
TRANSFORM_RATE = 0.1
"""A transform is tested as an optimizer that subtracts this multiple of its result."""

SHAPES = {
    "number": (),
    "pair": (2,),
    "vector": (5,),
    "tall": (4, 3),
    "wide": (3, 5),
    "kernel": (4, 2, 1, 2),
    "embedding": (3, 3),
    "volume": (2, 2, 3, 2, 2),
}
DEFAULT_PARAMETER_NAMES = ("number", "vector", "tall", "wide", "kernel")
NON_FINITE_VALUES = {0: np.nan, 4: np.inf, 5: np.nan, 11: np.nan}


@functools.cache
def _draw_uniform(name, shape, seed, low, high):
    # RandomState's stream is frozen across NumPy's releases; Generator's is not.
    if SHAPES.get(name) != shape:
        random = np.random.RandomState([seed, zlib.crc32(name.encode())])
        return np.array(random.uniform(low, high, shape))
    random = np.random.RandomState(seed)
    return {key: np.array(random.uniform(low, high, size)) for key, size in SHAPES.items()}[name]


def get_initial_weights(name, shape):
    return _draw_uniform(name, shape, 0, -1, 1)


def get_curvature(name, shape):
    return _draw_uniform(name, shape, 1, 0.5, 2)


def get_noise(name, shape, t):
    """Return the displacement of the minimum at update `t`, which is zero if `t` is None."""
    return 0 if t is None else _draw_uniform(name, shape, 3 + t, -0.5, 0.5)


def get_center(name, shape):
    return _draw_uniform(name, shape, 2, -1, 1)


@dataclass(frozen=True)
class DecayingSchedule:
    """A schedule, for rules whose result depends on where the learning rate is applied."""

    initial: float

    def __str__(self):
        # This text is part of the keys of the recordings.
        return f"Falling(first={self.initial!r})"

    def __call__(self, t):
        return self.initial / (1 + t / 4)


@dataclass(frozen=True)
class ComparisonCase:
    rule: str
    arguments: dict = field(default_factory=dict)
    reference: object = "torch"
    """A `Peer` from `peers.py`. In `cases/core.py`, the name of a package."""
    parameter_names: tuple = DEFAULT_PARAMETER_NAMES
    """Keys of `SHAPES`."""
    wrappers: tuple = ()
    """Pairs of a name and its arguments, outermost first."""
    injects_non_finite: bool = False
    shapes: dict | None = None
    """Any parameter names and shapes. Replaces `parameter_names`."""
    options: dict = field(default_factory=dict)
    """Options for the library's optimizer only, such as `batch_axes`, `layout` and `role`."""
    compute_inputs: Callable | None = None
    """Maps `(params, grads, t)` to inputs other than `loss` and `hessian`."""
    float64_tolerance: float = 1e-9
    float32_tolerance: float = 1e-4

    def __str__(self):
        """Return the case's key in its recording."""

        def format_call(name, arguments, *inner):
            keywords = (f"{key}={value}" for key, value in arguments.items())
            return f"{name}({','.join([*inner, *keywords])})"

        text = format_call(self.rule, self.arguments | self.options)
        for name, arguments in reversed(self.wrappers):
            text = format_call(name, arguments, text)
        shapes = [f"{name}:{'x'.join(map(str, x))}" for name, x in (self.shapes or {}).items()]
        return "-".join([text, str(self.reference), *shapes])

    @property
    def tested_rules(self):
        """The wrappers, if there are any, or else the rule."""
        return [name for name, _ in self.wrappers] or [self.rule]

    @property
    def parameter_shapes(self):
        return self.shapes or {name: SHAPES[name] for name in self.parameter_names}

    def get_tolerance(self, dtype):
        return self.float64_tolerance if dtype == np.float64 else self.float32_tolerance

    def make_initial_params(self, dtype=np.float64):
        return {
            name: get_initial_weights(name, shape).astype(dtype)
            for name, shape in self.parameter_shapes.items()
        }

    def compute_gradients(self, params, t):
        grads, inputs = compute_gradients(params, t, self.injects_non_finite)
        return grads, inputs | (
            self.compute_inputs(params, grads, t) if self.compute_inputs else {}
        )


def compute_gradients(params, t, injects_non_finite=False):
    """Return the gradients at update `t`, and the inputs `loss` and `hessian`.

    The loss is the sum of `curvature * (weight - center - noise)^2 / 2`.
    """
    grads, hessian, loss = {}, {}, 0
    for name, x in params.items():
        curvature, noise = get_curvature(name, x.shape), get_noise(name, x.shape, t)
        error = np.array(x - get_center(name, x.shape) - noise, x.dtype)
        grads[name] = np.array(curvature * error, x.dtype)
        hessian[name] = np.array(curvature * (0.4 + noise), x.dtype)
        loss += np.sum(grads[name].astype(np.float64) * error) / 2
    if injects_non_finite and t in NON_FINITE_VALUES:
        grads["vector"][2] = NON_FINITE_VALUES[t]
    return grads, {"loss": float(loss), "hessian": hessian}


def run_descent(case, step, get_evaluation_weights=None, dtype=np.float64):
    """Return one row of all weights for each of `CHECKED_STEPS`, then the evaluation weights.

    `step(params, grads, inputs, t)` returns the new parameters, as a dictionary of NumPy arrays.
    """
    params, rows = case.make_initial_params(dtype), []
    for t in range(STEP_COUNT):
        params = step(params, *case.compute_gradients(params, t), t)
        if t + 1 in CHECKED_STEPS:
            rows.append(params)
    rows.append(get_evaluation_weights(params) if get_evaluation_weights else params)
    return np.array(
        [np.concatenate([np.ravel(row[name]) for name in case.parameter_shapes]) for row in rows]
    )
