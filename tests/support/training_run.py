"""A training run that keeps its parameters in one configuration's array library between steps."""

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from tests.support.backend_configs import to_numpy


class TrainingRun:
    def __init__(self, config, rule, params, *arguments, **keywords):
        self.config, self.optimizer = config, rule(*arguments, backend=config.backend, **keywords)
        self._params, self._update = config.copy_arrays(params), self._apply_gradients
        if config.compiled:
            state = self.optimizer.state
            self._update = mx.compile(self._apply_gradients, inputs=state, outputs=state)

    def _apply_gradients(self, params, grads):
        if isinstance(params, mx.array):
            return self.optimizer.apply_gradients(grads, params)
        self.optimizer.update(params, grads)
        return params

    def __call__(self, grads, step_count=1):
        """Run `step_count` steps and return the parameters. A scalar fills every gradient."""
        if isinstance(grads, int | float):
            grads = tree_map(lambda x: np.full_like(x, grads), self.params)
        self.grads = self.config.copy_arrays(grads)
        return self.run_steps(self.grads, step_count)

    def run_steps(self, grads, step_count=1):
        """Run `step_count` steps on `grads`, which are already in the configuration's library."""
        for _ in range(step_count):
            self._params = self._update(self._params, grads)
            if self.config.library == "mlx":
                mx.eval(self._params, self.optimizer.state)
        return self.params

    @property
    def params(self):
        return tree_map(np.array, to_numpy(self._params))

    def get_evaluation_parameters(self):
        return to_numpy(self.optimizer.evaluation_parameters(self._params))

    def get_state(self, name):
        """Return the only tensor state that its rule declares as `name`."""
        state_dict = self.optimizer.state_dict()
        (array,) = (x for key, x in state_dict.items() if key.endswith((f":{name}", f"/{name}")))
        return to_numpy(array)
