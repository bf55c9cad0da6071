"""Finds each rule's peer from the cases in `tests/library/cases`.

A case hides its peer in a function that records a trajectory through an adapter. This module calls
that function with the adapters replaced, and receives the arguments that it passes to them.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any
from unittest import mock

from optdsl import std
from optdsl.api.optimizer import Optimizer
from tests.library import catalog
from tests.library.comparison import build_case_optimizer
from tests.library.problem import ComparisonCase

_PEER_PACKAGES = ("pytorch_optimizer", "heavyball", "timm", "schedulefree", "emerging_optimizers")


@dataclass(frozen=True)
class TorchDeclaration:
    """The arguments of `run_case` in the PyTorch adapter."""

    case: ComparisonCase
    build: Callable[..., Any]
    step: Callable[..., Any] | None = None
    flatten: bool = False
    create_graph: bool = False


@dataclass(frozen=True)
class OptaxDeclaration:
    """The arguments of `run_case` in the optax adapter."""

    case: ComparisonCase
    source: str | Callable[..., Any]
    rename: dict[str, str]
    fixed: dict[str, Any]


def read_peer_versions() -> dict[str, str]:
    versions = {}
    for package in _PEER_PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def list_declared_rules() -> list[str]:
    """The optimizers that have no case in `core.py`. `benchmarks.matrix` measures the others."""
    core = {rule for case in catalog.CASE_MODULES["core"].CASES for rule in case.tested_rules}
    rules = {rule for case in catalog.ALL_CASES for rule in case.tested_rules} - core
    return sorted(rule for rule in rules if std[rule].kind == "optimizer")


def list_cases(rule: str) -> list[ComparisonCase]:
    """The first case for each reference of `rule`. The first of all has the default arguments."""
    first_cases: dict[str, ComparisonCase] = {}
    for case in catalog.get_cases(rule):
        first_cases.setdefault(str(case.reference), case)
    return list(first_cases.values())


def build_optimizer(case: ComparisonCase) -> Optimizer:
    """The rule of `case`, with its arguments and with default options."""
    return build_case_optimizer(replace(case, options={}))


@functools.cache
def import_adapter(package: str) -> Any:
    """Import the adapter for "torch" or "optax", and undo its switch to float64."""
    adapter = importlib.import_module(f"tests.library.references.{package}_adapter")
    if package == "torch":
        adapter.torch.set_default_dtype(adapter.torch.float32)
    else:
        adapter.jax.config.update("jax_enable_x64", False)
        adapter.jax.config.update("jax_disable_jit", False)
    return adapter


def find_declaration(case: ComparisonCase) -> TorchDeclaration | OptaxDeclaration | None:
    """None if the reference is a formula, or if its framework is not installed."""
    is_optax = str(case.reference) == "optax"
    package, capture = ("optax", OptaxDeclaration) if is_optax else ("torch", TorchDeclaration)
    if str(case.reference) == "formula" or not importlib.util.find_spec(package):
        return None
    with mock.patch.object(import_adapter(package), "run_case", capture):
        return case.reference.run_case(case)
