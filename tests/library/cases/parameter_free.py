"""Rules and wrappers that estimate their own rate."""

import pkgutil

from tests.library.declarations import RuleTraits, make_cases, make_wrapper_cases
from tests.library.peers import class_peer, optax_peer, pytorch_optimizer_peer, torch_peer
from tests.library.problem import ComparisonCase, DecayingSchedule

SMALL = {"parameter_names": ("vector", "tall")}
BETAS = {"beta1": 0.8, "beta2": 0.9}
ESTIMATE = {"lr": 0.5, "d0": 1e-2, "growth_rate": 1.2, "weight_decay": 0.2}
DECOUPLED = {"d0": 1e-2, "weight_decay": 0.2, "weight_decouple": True}


def build_mechanic(case):
    optax = pkgutil.resolve_name("optax")
    return optax.contrib.mechanize(optax.adam(case.arguments["lr"]), **case.wrappers[0][1])


def build_trac(params, case):
    arguments = dict(case.wrappers[0][1])
    betas = [1 - 0.1 ** (index + 1) for index in range(arguments.pop("num_betas", 6))]
    inner = pkgutil.resolve_name("torch.optim:Adam")(params.values(), **case.arguments)
    return pkgutil.resolve_name("pytorch_optimizer:TRAC")(inner, betas, **arguments)


def step_with_path_lengths(optimizer, closure, inputs):
    """The peer subtracts consecutive norms. Path lengths make those the norms of differences."""
    torch, group = pkgutil.resolve_name("torch"), optimizer.param_groups[0]

    def evaluate_gradient(point):
        torch.nn.utils.vector_to_parameters(point.clone(), group["params"])
        closure()
        return torch.cat([param.grad.flatten() for param in group["params"]])

    current = torch.nn.utils.parameters_to_vector(group["params"]).detach()
    previous, group["point"] = group.get("point", current), current
    change = evaluate_gradient(previous) - evaluate_gradient(current)
    lengths = torch.stack([(current - previous).norm(), change.norm()])
    group["lengths"] = group.get("lengths", 0) + lengths
    optimizer.get_norms_by_group = lambda *_: [x.clone() for x in group["lengths"]]
    optimizer.step()


CASES = [
    *make_cases(
        "dadaptadam",
        pytorch_optimizer_peer(),
        {**ESTIMATE, **BETAS, "eps": 1e-2, "bias_correction": True},
        DECOUPLED,
        **SMALL,
    ),
    ComparisonCase(
        "dadapt_adam",
        {"estim_lr0": 1e-2, "growth_rate": 1.2, "bias_correction": False},
        pytorch_optimizer_peer("dadaptadam", rename={"estim_lr0": "d0"}),
        **SMALL,
    ),
    *make_cases(
        "dadaptsgd", pytorch_optimizer_peer(), {**ESTIMATE, "momentum": 0.5}, DECOUPLED, **SMALL
    ),
    *make_cases(
        "dadaptadagrad",
        pytorch_optimizer_peer(),
        {**ESTIMATE, "growth_rate": 1.02, "momentum": 0.5, "eps": 0.1},
        **SMALL,
    ),
    *make_cases(
        "dadaptadan",
        class_peer(
            "dadaptation:DAdaptAdan",
            rename={"weight_decouple": "no_prox"},
            fixed={"weight_decay": 0},
        ),
        {**ESTIMATE, **BETAS, "beta3": 0.95, "eps": 1e-2},
        DECOUPLED,
        **SMALL,
    ),
    *make_cases(
        "dadaptlion",
        pytorch_optimizer_peer(),
        {"lr": 0.5, "d0": 1e-2, "weight_decay": 0.2, **BETAS},
        DECOUPLED,
        **SMALL,
    ),
    *make_cases(
        "cocob",
        optax_peer("contrib.cocob"),
        {"lr": DecayingSchedule(0.5), "alpha": 10, "eps": 0.2, "weight_decay": 0.2},
        **SMALL,
    ),
    *make_cases(
        "alig",
        pytorch_optimizer_peer(),
        {"max_lr": 0.35, "momentum": 0.5},
        {"max_lr": 0.35, "momentum": 0.5, "adjusted_momentum": True},
        **SMALL,
    ),
    *make_cases(
        "momo_adam",
        optax_peer("contrib.momo_adam"),
        {"lr": 0.5, **BETAS, "eps": 1e-2, "lower_bound": 0.3, "weight_decay": 0.05}
        | {"adapt_lower_bound": True},
        **SMALL,
    ),
    *make_cases(
        "adaptive_sgd",
        pytorch_optimizer_peer("asgd", step=step_with_path_lengths),
        {"lr": 0.1, "amplifier": 0.5, "weight_decay": 0.2, "theta": 2, "dampening": 2, "eps": 0.01},
        **SMALL,
    ),
    *make_wrapper_cases(
        "mechanic",
        "adam",
        {"lr": 1},
        optax_peer(build_mechanic),
        {"weight_decay": 0.5, "eps": 1e-3, "s_init": 0.01, "num_betas": 3},
        **SMALL,
    ),
    *make_wrapper_cases(
        "trac",
        "adam",
        {"lr": 0.1},
        torch_peer(build_trac, "pytorch_optimizer"),
        {"num_betas": 3, "s_prev": 0.02, "eps": 1e-3},
        **SMALL,
    ),
]

MASK = {"infinite_weight": "It reduces over the weights, or multiplies by their displacement."}
L2_PENALTY = {"infinite_weight_with_decay": "An L2 penalty makes the gradient infinite."}
DADAPT = RuleTraits(convergence_arguments={"d0": 0.03}, exemptions=L2_PENALTY)
TRAITS = {
    **dict.fromkeys(("dadaptadam", "dadaptsgd", "dadaptadagrad", "dadaptlion"), DADAPT),
    "dadaptadan": RuleTraits(convergence_arguments={"d0": 0.03}),
    "cocob": RuleTraits(exemptions=MASK),
    "alig": RuleTraits(unrecorded_arguments={"eps": "test_alig_step_matches_formula"}),
    "momo_adam": RuleTraits(exemptions=MASK),
    "adaptive_sgd": RuleTraits(
        unbounded_arguments=("dampening",),
        exemptions=MASK | dict.fromkeys(["zero_lr", "lr_assignment"], "`lr` is the first rate."),
    ),
    "mechanic": RuleTraits(constant_arguments=("num_betas",), exemptions=MASK),
    "trac": RuleTraits(
        convergence_arguments={"s_prev": 1e-3}, constant_arguments=("num_betas",), exemptions=MASK
    ),
}
