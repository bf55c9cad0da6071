"""`Transform`: a transform rule with its arguments, used outside an optimizer."""

from typing import Any

from optdsl.api.display import ReprMixin
from optdsl.api.run_settings import Settings, parse_settings
from optdsl.diagnostics.errors import Error
from optdsl.ir.ops import Op
from optdsl.runtime.conversion.loading import conform_state
from optdsl.runtime.engine import Engine
from optdsl.runtime.executable import Donation
from optdsl.runtime.seeds import choose_seed
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.checkpoint import parse_state_tree
from optdsl.runtime.state.tree import OptimizerState, check_same_model, escape_name
from optdsl.trees.flattened_tree import pair_leaves
from optdsl.trees.tree_spec import Tree, flatten_tree, unflatten_tree


class Transform(ReprMixin):
    """Maps gradients to gradients. The caller holds its state."""

    def __init__(self, hyperparameters: Hyperparameters, options: Options) -> None:
        self._engine, self._options = Engine(hyperparameters, options), options
        self._seed = choose_seed(hyperparameters, options)

    @property
    def hyperparameters(self) -> Hyperparameters:
        return self._engine.hyperparameters

    @property
    def options(self) -> Options:
        return self._options

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise Error(
                f"`{name}` cannot be set on a transform; create another and pass it the state"
            )
        super().__setattr__(name, value)

    def transform(
        self, grads: Tree, state: Tree = None, params: Tree = None, **inputs: Any
    ) -> tuple[Tree, Tree]:
        """Return the transformed gradients and the next state, and change no argument."""
        engine, name = self._engine, self.hyperparameters.name
        next_state = conform_state(
            parse_state_tree(name, state), self.hyperparameters, self.options
        )
        flattened = pair_leaves(grads, grads if params is None else params)
        if flattened.parameters and params is None:
            parameters = engine.specialize_tree(flattened, next_state).distinct_parameters
            if any(x.uses_op(Op.PARAM) or x.lowered.siblings for x in parameters):
                raise Error(f"`{name}` reads the parameters, so it needs `params=`")
        state_keys = next_state.layout.locations.keys()
        with engine.lock:
            self._select_seed(next_state)
            engine.run_step(flattened, next_state, inputs, Donation())
        added_keys = sorted(next_state.layout.locations.keys() - state_keys)
        # Without `params`, a name that `grads` lacks may only have no gradient in this step.
        if added_keys and (
            params is not None or state_keys.isdisjoint(map(escape_name, flattened.spec.names))
        ):
            advice = "pass every parameter as `params=`"
            check_same_model(state_keys, added_keys, flatten_tree(flattened.model)[0].names, advice)
        next_state.increment_step()
        return unflatten_tree(flattened.spec, flattened.parameters), next_state.export_tree()

    def _select_seed(self, state: OptimizerState) -> None:
        """Continue the samples of `state`, unless the `seed` option overrides its seed."""
        if (seed := self._seed) is not None:
            if not state.tree:
                seed = choose_seed(self.hyperparameters, self._options, fallback=seed) or 0
            elif self._options.seed is None:
                seed = parse_settings(state.settings).seed or 0
            self._engine.set_seed(seed, state)
            state.set_settings(Settings(seed, {}).format_text())
