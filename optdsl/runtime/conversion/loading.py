"""Makes a parsed state one of the running rule."""

__lazy_modules__ = ["optdsl.runtime.conversion.rewrapping"]

from optdsl.compiler.read_facts import list_read_facts
from optdsl.runtime.conversion.rewrapping import rewrap_state
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options
from optdsl.runtime.state.fact_record import get_fact_text, parse_fact_record, set_fact_text
from optdsl.runtime.state.tree import OptimizerState


def conform_state(
    saved: OptimizerState, hyperparameters: Hyperparameters, options: Options
) -> OptimizerState:
    """Return `saved` as a state of `hyperparameters`. Raises if it belongs to another rule."""
    state = saved if saved.rule == hyperparameters.name else rewrap_state(saved, hyperparameters)
    if (
        saved.is_format_1
        and options.layout != "mlx"
        and state.has_parameters
        and "batch_axes" in list_read_facts(hyperparameters.definitions.values())
    ):
        assert state.adapter
        record = parse_fact_record(get_fact_text(state.tree))._replace(ignores_layout=True)
        set_fact_text(state.tree, record.format_text(), state.adapter)
    return state
