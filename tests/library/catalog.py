"""Discovers the modules in `cases/`, and loads their recordings."""

import functools
import importlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.library.declarations import RuleTraits

DIRECTORY = Path(__file__).parent
CASE_MODULES = {
    path.stem: importlib.import_module(f"tests.library.cases.{path.stem}")
    for path in sorted((DIRECTORY / "cases").glob("[!_]*.py"))
}
ALL_CASES = [case for module in CASE_MODULES.values() for case in module.CASES]
SAMPLED_RULES = {
    rule for module in CASE_MODULES.values() for rule in getattr(module, "SAMPLED_RULES", ())
}
_MODULE_NAME_BY_KEY = {
    str(case): name for name, module in CASE_MODULES.items() for case in module.CASES
}
_TRAITS = {
    rule: traits
    for module in CASE_MODULES.values()
    for rule, traits in getattr(module, "TRAITS", {}).items()
}
_CASES_BY_RULE = defaultdict(list)
for _case in ALL_CASES:
    for _rule in _case.tested_rules:
        _CASES_BY_RULE[_rule].append(_case)


def get_traits(rule):
    return _TRAITS.get(rule, RuleTraits())


def get_cases(rule):
    return _CASES_BY_RULE[rule]


def get_rule_arguments(case, rule):
    """Return the arguments that `case` passes to `rule`, which may be one of its wrappers."""
    return dict(case.wrappers).get(rule, case.arguments)


def get_representative_case(rule):
    """Return the last of the cases that pass the most arguments to `rule`."""
    return max(reversed(get_cases(rule)), key=lambda case: len(get_rule_arguments(case, rule)))


def find_module_name(name):
    """Return the module in `cases/` that `name` refers to. Without `.py`, a rule has priority."""
    stem = name.removesuffix(".py")
    return stem if stem in CASE_MODULES and not _CASES_BY_RULE.get(name) else None


def select_rules(names):
    """Replace each name of a module in `cases/` by the rules that it tests."""
    rules = set()
    for name in names:
        if module_name := find_module_name(name):
            cases = CASE_MODULES[module_name].CASES
            rules.update(rule for case in cases for rule in case.tested_rules)
        else:
            rules.add(name)
    return rules


def get_recording_path(module_name):
    return DIRECTORY / "recordings" / f"{module_name}.npz"


@functools.cache
def load_recording(module_name):
    if not get_recording_path(module_name).exists():
        return {}
    with np.load(get_recording_path(module_name)) as file:
        return dict(file)


def get_recorded_weights(case):
    recording = load_recording(_MODULE_NAME_BY_KEY[str(case)])
    assert str(case) in recording, f"run `python -m tests.library.record {case.tested_rules[0]}`"
    return recording[str(case)]
