"""The schedule-free rules under pytorch_optimizer's names, and the wrapper."""

import pkgutil

from tests.library.declarations import RuleTraits, make_cases, make_wrapper_cases
from tests.library.peers import class_peer, pytorch_optimizer_peer, torch_peer
from tests.library.problem import ComparisonCase, DecayingSchedule

SMALL = {"parameter_names": ("vector", "tall")}
AVERAGING = {"weight_decay": 0.2, "r": 0.5, "weight_lr_power": 1}
ADAM = {"lr": 0.05, "beta1": 0.8, "beta2": 0.9, "eps": 1e-2, **AVERAGING}


def build_wrapper(params, case):
    arguments = dict(case.wrappers[0][1])
    arguments["weight_decay_at_y"] = arguments.pop("weight_decay", 0)
    inner = pkgutil.resolve_name("torch.optim:Adagrad")(params.values(), **case.arguments)
    return pkgutil.resolve_name("schedulefree:ScheduleFreeWrapper")(inner, **arguments)


CASES = [
    *make_cases(
        "schedulefreesgd",
        pytorch_optimizer_peer(),
        {"lr": DecayingSchedule(0.3), "momentum": 0.7, "warmup_steps": 4, **AVERAGING},
        **SMALL,
    ),
    *make_cases(
        "schedulefreeadamw",
        pytorch_optimizer_peer(),
        {**ADAM, "warmup_steps": 4, "decoupling_c": 10},
        **SMALL,
    ),
    ComparisonCase(
        "schedule_free_adamw",
        {"lr": 0.05, "decoupling_c": 20},
        pytorch_optimizer_peer("schedulefreeadamw"),
        **SMALL,
    ),
    *make_cases(
        "schedulefreeradam", pytorch_optimizer_peer(), {"lr": 0.5, "weight_lr_power": 1}, **SMALL
    ),
    ComparisonCase(
        "schedulefreeradam",
        {**ADAM, "silent_sgd_phase": False},
        class_peer("schedulefree:RAdamScheduleFree"),
        **SMALL,
    ),
    *make_wrapper_cases(
        "schedule_free",
        "adagrad",
        {"lr": 0.3},
        torch_peer(build_wrapper, "schedulefree"),
        {"momentum": 0.7, **AVERAGING},
        **SMALL,
    ),
    ComparisonCase(
        "adagrad",
        {"lr": DecayingSchedule(0.3), "weight_decay": 0.3},
        torch_peer(build_wrapper, "schedulefree"),
        wrappers=(("schedule_free", {"weight_decay": 0.1}),),
        **SMALL,
    ),
]

POSITIVE_BETA = {"zero_assignment": "The training weights are divided by the momentum."}
TRAITS = {
    "schedulefreesgd": RuleTraits(exemptions=POSITIVE_BETA),
    "schedulefreeadamw": RuleTraits(exemptions=POSITIVE_BETA),
    # With the default `beta2`, no step is taken before the fifth.
    "schedulefreeradam": RuleTraits(
        arguments={"silent_sgd_phase": False}, exemptions=POSITIVE_BETA
    ),
}
