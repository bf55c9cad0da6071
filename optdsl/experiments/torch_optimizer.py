"""Updates a PyTorch module in the training loop."""

from collections.abc import Callable
from itertools import chain
from typing import Any

from optdsl.torch import Optimizer
from optdsl.trees.tree_spec import Tree


class ModuleOptimizer(Optimizer):
    """Has the `update` of `optdsl.Optimizer`, but reads the module's gradients from `.grad`."""

    def update(
        self, model: Tree, grads: None, closure: Callable[[], tuple[Any, None]], **inputs: Any
    ) -> None:
        # `step` starts with a call of its closure, but the loop has already run that backward pass.
        results = chain([(None, None)], iter(closure, None))
        self.step(lambda: next(results)[0], **inputs)
