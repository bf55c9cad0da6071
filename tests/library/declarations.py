"""What a module in `cases/` declares. Only `CASES` is required.

    CASES = [
        *make_cases("tiger", pytorch_optimizer_peer(), {"lr": 0.05, "beta": 0.8}),
        *make_wrapper_cases("ema", "adam", {"lr": 0.05}, torch_peer(build_ema), {"decay": 0.8}),
    ]
    TRAITS = {"sgld": RuleTraits(exemptions={"zero_fixed_point": "It adds noise."})}
    SAMPLED_RULES = ["sgld"]

The slow tests, such as those of the compiled backends, run only `SAMPLED_RULES` by default.
Together these must use every IR operation that any rule uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.library.problem import ComparisonCase

EXEMPTIBLE_PROPERTIES = {
    "default_case": "A case has the default arguments.",
    "zero_fixed_point": "Zero weights with zero gradients stay zero.",
    "nan_propagation": "A NaN gradient reaches its weight.",
    "zero_lr": "A step with `lr=0` is accepted, and leaves the weights unchanged.",
    "zero_assignment": "`lr`, `weight_decay`, `beta1` and `beta2` can be set to 0 during a run.",
    "lr_assignment": "`lr` can be changed during a run.",
    "separate_matrices": "A stack is updated as if its matrices were separate parameters.",
    "zero_derivative": "`mx.grad` of a step is finite at zero weights and gradients.",
    "infinite_weight": "A weight of -inf with a zero gradient affects no other weight.",
    "infinite_weight_with_decay": "The same with weight decay, which an L2 penalty fails.",
}


@dataclass(frozen=True)
class RuleTraits:
    """How `test_properties.py` runs one rule. Most rules need none.

    The parameters and options come from the rule's first case, as does a wrapper's inner rule.
    """

    arguments: dict = field(default_factory=dict)
    """Arguments for every property, such as a rank that fits small matrices."""
    convergence_arguments: dict | None = None
    """Arguments with which the rule converges. By default, a few values of `lr` are tried."""
    constant_arguments: tuple = ()
    """Numeric arguments that are sizes or counts, and so cannot be schedules."""
    unbounded_arguments: tuple = ()
    """Arguments that are named like decay rates, such as `beta`, but may exceed 1."""
    unrecorded_arguments: dict = field(default_factory=dict)
    """Maps each argument that no case changes to the name of the test that covers it."""
    exemptions: dict = field(default_factory=dict)
    """Maps keys of `EXEMPTIBLE_PROPERTIES` to the reasons why they do not apply."""
    project: Callable | None = None
    """For a constrained rule, maps `(x, initial_weights)` to the feasible weights nearest to `x`.
    Convergence then counts only the loss above that of the projected minimum."""

    def __post_init__(self):
        if unknown := self.exemptions.keys() - EXEMPTIBLE_PROPERTIES.keys():
            raise ValueError(f"exemptions has {unknown}, expected {list(EXEMPTIBLE_PROPERTIES)}")


def make_cases(rule, reference, *argument_sets, **fields):
    """Return a case with the rule's defaults, then one for each of `argument_sets`.

    `fields` are those of `ComparisonCase`, such as `parameter_names`, `shapes` and `options`.
    """
    return [
        ComparisonCase(rule, arguments, reference, **fields) for arguments in ({}, *argument_sets)
    ]


def make_wrapper_cases(wrapper, inner, inner_arguments, reference, *argument_sets, **fields):
    """Like `make_cases`, for `wrapper` around the rule `inner`."""
    return [
        ComparisonCase(
            inner, inner_arguments, reference, wrappers=((wrapper, arguments),), **fields
        )
        for arguments in ({}, *argument_sets)
    ]
