"""References for the rules that evaluate the model. Random ones receive the library's samples."""

from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import numpy as np

import optdsl
from tests.library.peers import Peer, join_tuple_arguments, optax_peer, torch_peer
from tests.library.problem import STEP_COUNT, TRANSFORM_RATE, ComparisonCase, run_descent

SEED_OPTIONS = {"seed": 0}
# Its samples have the call path, and so the values, of those in the library's `hessian_diagonal`.
_GAUSSIAN_PROBE = """
def hessian_diagonal(index):
    samples = []
    repeat index + 1:
        samples += [normal()]
    return samples[index]
"""


class NoiselessCase(ComparisonCase):
    """A quasi-Newton method needs the same loss at every step."""

    def compute_gradients(self, params, t):
        return super().compute_gradients(params, None)


def draw_samples(case, expression, helpers=""):
    """Return, for each step, the value by parameter name that a rule gets for `expression`."""
    rules = optdsl.loads(f"{helpers}\noptimizer probe():\n    param = {expression}\n")
    probe, params = rules.probe(backend="numpy", **SEED_OPTIONS), case.make_initial_params()
    return [probe.apply_gradients(params, params) for _ in range(STEP_COUNT)]


def _build_wrapper(class_name, params, case):
    import pytorch_optimizer
    import torch

    ((_, arguments),) = case.wrappers
    reference, tensors = getattr(pytorch_optimizer, class_name), list(params.values())
    base, model = torch.optim.SGD, torch.nn.ParameterList()
    if class_name == "GSAM":
        arguments = dict(arguments)
        rho = arguments.pop("rho", 0.05)
        base, scheduler = base(tensors, **case.arguments), SimpleNamespace(step=lambda: rho)
        return reference(tensors, base, model, scheduler, **arguments)
    leading_arguments = [model] if class_name == "WSAM" else []
    return reference(*leading_arguments, tensors, base, **arguments, **case.arguments)


def make_wrapper_peer(class_name):
    """Return a peer for one of pytorch_optimizer's wrappers, around SGD."""

    def run_step(optimizer, closure, inputs):
        optimizer.step((lambda: (None, closure())) if class_name == "GSAM" else closure)

    def build_optimizer(params, case):
        return _build_wrapper(class_name, params, case)

    return torch_peer(build_optimizer, "pytorch_optimizer", step=run_step)


def _run_ssam(case):
    """On one parameter, ranking the whole model is ranking that parameter."""
    import torch

    steps = iter(draw_samples(case, "uniform()"))

    def run_step(optimizer, closure, inputs):
        (param,), (samples,) = optimizer.param_groups[0]["params"], next(steps).values()
        mask = optimizer.state[param].get("mask", torch.zeros_like(param, dtype=torch.bool))
        permutation = torch.tensor(samples)[~mask].argsort()
        with mock.patch("torch.randperm", lambda *_, **__: permutation):
            optimizer.step(closure)

    return torch_peer(lambda *x: _build_wrapper("SSAM", *x), step=run_step).run_case(case)


def make_hutchinson_peer(class_name, default_distribution):
    """The problem's Hessian is diagonal, so every Rademacher sample gives the same estimate."""

    def run_case(case):
        import pytorch_optimizer
        import torch

        reference = getattr(pytorch_optimizer, class_name)
        sample_sets = [
            draw_samples(case, f"hessian_diagonal({index})", _GAUSSIAN_PROBE)
            for index in range(case.arguments.get("num_samples", 1))
        ]
        steps = zip(*sample_sets, strict=True)

        def build_optimizer(params, case):
            arguments = {"hessian_distribution": default_distribution} | case.arguments
            return reference(params.values(), **join_tuple_arguments(reference, arguments))

        def run_step(optimizer, closure, inputs):
            samples = iter([x for by_name in next(steps) for x in by_name.values()])
            with mock.patch("torch.randn_like", lambda _: torch.tensor(next(samples))):
                optimizer.step()

        return torch_peer(build_optimizer, step=run_step, create_graph=True).run_case(case)

    return Peer("pytorch_optimizer", run_case)


def _run_bsam(case):
    """The paper's update. pytorch_optimizer's BSAM keeps both perturbations in the weights."""
    defaults = {"lr": 0.5, "beta1": 0.9, "beta2": 0.999, "rho": 0.05, "damping": 0.1}
    a = SimpleNamespace(**defaults | {"weight_decay": 1e-4} | case.arguments)
    samples, momenta, scales = draw_samples(case, "normal()"), defaultdict(float), {}

    def run_step(params, grads, inputs, t):
        s = {name: scales.get(name, 1.0) for name in params}
        noisy = {k: w + samples[t][k] / np.sqrt(a.num_data * s[k]) for k, w in params.items()}
        g = case.compute_gradients(noisy, t)[0]
        uphill = {k: w + a.rho * g[k] / s[k] for k, w in params.items()}
        for k, perturbed in case.compute_gradients(uphill, t)[0].items():
            gradient = perturbed + a.weight_decay * params[k]
            momenta[k] = a.beta1 * momenta[k] + (1 - a.beta1) * gradient
            precision = np.sqrt(s[k]) * abs(g[k]) + a.weight_decay + a.damping
            scales[k] = a.beta2 * s[k] + (1 - a.beta2) * precision
        return {k: np.array(w - a.lr * momenta[k] / scales[k]) for k, w in params.items()}

    return run_descent(case, run_step)


def _build_optax_lbfgs(case):
    import optax

    arguments = {"max_backtracking_steps": 10, "decrease_factor": 0.5} | case.arguments
    lr, history_size = arguments.pop("lr", 1), arguments.pop("history_size", 10)
    search = optax.scale_by_backtracking_linesearch(increase_factor=np.inf, **arguments)
    lbfgs = optax.lbfgs(lr, history_size, linesearch=search)

    def compute_loss(params):
        weights = {name: np.array(x) for name, x in params.items()}
        return np.float64(case.compute_gradients(weights, None)[1]["loss"])

    def update_weights(*operands, value, grad, value_fn):
        return lbfgs.update(*operands, value=np.float64(value), grad=grad, value_fn=compute_loss)

    return optax.GradientTransformationExtraArgs(lbfgs.init, update_weights)


def _build_optax_scale_by_lbfgs(case):
    import optax

    scale = optax.scale_by_lbfgs(case.arguments.get("history_size", 10))
    return optax.chain(scale, optax.scale(-TRANSFORM_RATE))


def _run_torch_lbfgs(case):
    """PyTorch divides the first step by the gradient's L1 norm, which its rate undoes here."""
    import torch

    lr = case.arguments["lr"]

    def build_optimizer(params, case):
        history_size = case.arguments["history_size"]
        return torch.optim.LBFGS(params.values(), max_iter=1, history_size=history_size)

    def run_step(optimizer, closure, inputs):
        (group,) = optimizer.param_groups
        gradient = torch.cat([param.grad.flatten() for param in group["params"]])
        ratio = max(gradient.norm(1), 1) / max(gradient.norm(2), 1)
        group["lr"] = lr if optimizer.state else lr * float(ratio)
        optimizer.step(closure)

    return torch_peer(build_optimizer, step=run_step).run_case(case)


SSAM_PEER = Peer("pytorch_optimizer", _run_ssam)
BSAM_PEER = Peer("formula", _run_bsam)
OPTAX_LBFGS_PEER = optax_peer(_build_optax_lbfgs)
OPTAX_SCALE_BY_LBFGS_PEER = optax_peer(_build_optax_scale_by_lbfgs)
TORCH_LBFGS_PEER = Peer("torch", _run_torch_lbfgs)
