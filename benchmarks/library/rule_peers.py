"""Turns the declared peer of a rule into candidates.

Many declarations patch their peer, to fix a bug or to inject random samples, which slows it. So
the peer's class runs unmodified if it can be built from the parameters alone. Otherwise, as for a
wrapper, the declared constructor is used, and the mode is reported as "as declared".
"""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from benchmarks.library.peer_declarations import (
    OptaxDeclaration,
    TorchDeclaration,
    find_declaration,
    import_adapter,
    list_cases,
)
from benchmarks.library.torch_peers import (
    COMPILED_MODE,
    Params,
    TorchPeer,
    format_class_name,
    select_fastest_modes,
)
from optdsl.experiments.timing.baselines import jax
from optdsl.experiments.timing.baselines.torch import import_torch
from optdsl.experiments.timing.harness import Candidate, CandidateSpec
from optdsl.experiments.timing.result_checks import NullChecker
from optdsl.experiments.timing.workloads import Workload
from optdsl.ir.types import DType
from tests.library.comparison import list_input_names
from tests.library.problem import ComparisonCase

type _SpecBuilder = Callable[[Workload], Iterable[CandidateSpec]]
_PROBE_LAYOUT = {"layers": [{"weight": (16, 8), "bias": (16,)}]}
# Constructor arguments that some peers require, and that do not affect the work of a step.
_REQUIRED_ARGUMENTS = {"lr": 1e-3, "num_iterations": 10**6}


def _step_with_closure(optimizer: Any, closure: Callable[[], Any], inputs: Params) -> None:
    optimizer.step(closure)


def _instantiate_class(
    optimizer_class: type, case: ComparisonCase, params: Params, **keywords: Any
) -> Any:
    parameters = inspect.signature(optimizer_class).parameters
    required = {
        name: value
        for name, value in _REQUIRED_ARGUMENTS.items()
        if name in parameters and parameters[name].default is inspect.Parameter.empty
    }
    arguments = import_adapter("torch").join_tuple_arguments(optimizer_class, case.arguments)
    target: Any = list(params.values())
    if "model" in parameters:
        target = import_torch().nn.Module()
        target._parameters.update({name.replace(".", "_"): x for name, x in params.items()})
    elif "named_parameters" in parameters:
        target, required = params.items(), required | {"dim": 1024, "n_heads": 8, "verbose": False}
    return optimizer_class(target, **required | arguments | keywords)


def _create_sample_params(case: ComparisonCase) -> Params:
    tensors = case.make_initial_params("float32")
    return {name: import_torch().tensor(x, requires_grad=True) for name, x in tensors.items()}


def _build_class_peer(optimizer_class: type, case: ComparisonCase) -> TorchPeer:
    build = functools.partial(_instantiate_class, optimizer_class, case)
    peer = TorchPeer(format_class_name(optimizer_class), build, step=_step_with_closure)
    return select_fastest_modes(peer, optimizer_class)


def _list_torch_peers(declaration: TorchDeclaration) -> Iterator[TorchPeer]:
    """The class alone, then with the declared constructor, then also with the declared step."""
    case = declaration.case

    def build_optimizer(params: Params, **keywords: Any) -> Any:
        return declaration.build(params, replace(case, arguments=case.arguments | keywords))

    built = build_optimizer(_create_sample_params(case))
    optimizer = built[0] if isinstance(built, list) else built
    # The declaration may set a flag that selects the rule, as `trust_clip` turns LARS into LARC.
    parameters = inspect.signature(type(optimizer)).parameters
    flags = {
        name: True
        for name, value in getattr(optimizer, "defaults", {}).items()
        if value is True and name in parameters
    }
    peer = _build_class_peer(type(optimizer), replace(case, arguments=flags | case.arguments))
    peer = replace(peer, create_graph=declaration.create_graph)
    # A class of `torch.optim` is the peer of these rules only through the declared code.
    is_unmodified = not peer.name.startswith(("torch.", "tests."))
    if is_unmodified and not case.wrappers:
        has_closure = list_input_names(case.rule) & {"loss", "closure"} and not peer.create_graph
        yield peer if has_closure else replace(peer, step=TorchPeer.step)
    modes = peer.modes if peer.name.startswith("heavyball.") else {"as declared": {}}
    peer = replace(peer, build=build_optimizer, modes=modes)
    if is_unmodified or not declaration.step:
        yield peer
    if declaration.step:
        yield replace(peer, step=declaration.step)


def _list_optax_specs(declaration: OptaxDeclaration, workload: Workload) -> list[CandidateSpec]:
    case, source = declaration.case, declaration.source

    def build_candidate() -> Candidate:
        arguments = {declaration.rename.get(name, name): x for name, x in case.arguments.items()}
        transformation = (
            source(case)
            if callable(source)
            else import_adapter("optax").build_transformation(source, declaration.fixed | arguments)
        )
        return jax.build_transformation_candidate(transformation, workload, value=1.0)

    name = f"optax.{'chain' if callable(source) else source}"
    return [CandidateSpec(name, "jit", build_candidate, NullChecker())]


def _list_spec_builders(case: ComparisonCase) -> Iterator[_SpecBuilder]:
    """The declared peer, and then the optimizers of the same name in two libraries."""
    rule, declaration = case.tested_rules[0], find_declaration(case)
    if isinstance(declaration, OptaxDeclaration):
        yield functools.partial(_list_optax_specs, declaration)
        namesake = replace(declaration, source=f"contrib.{rule}", fixed={"lr": 1e-3})
        yield functools.partial(_list_optax_specs, namesake)
    elif declaration:
        with suppress(ImportError):
            yield from (peer.list_specs for peer in _list_torch_peers(declaration))
    with suppress(ImportError, KeyError):
        registry = importlib.import_module("pytorch_optimizer.optimizer").OPTIMIZERS
        yield _build_class_peer(registry[rule], case).list_specs


def _can_run(list_specs: _SpecBuilder) -> bool:
    """Whether one step on a tiny workload succeeds. A peer may fail in any way."""
    spec, *_ = list_specs(Workload("probe", _PROBE_LAYOUT, DType.FLOAT32))
    if spec.mode == COMPILED_MODE:
        return True
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        candidate = spec.build_candidate()
        candidate.prepare_step(0)
        candidate.run_step(0)
        return True
    return False


def find_peer(rule: str, workload: Workload) -> tuple[ComparisonCase, list[CandidateSpec]]:
    """The first case of `rule` with a peer that runs, and that peer's modes, if there is one."""
    cases = list_cases(rule)
    for case in cases:
        if list_specs := next(filter(_can_run, _list_spec_builders(case)), None):
            return case, list(list_specs(workload))
    return cases[0], []
