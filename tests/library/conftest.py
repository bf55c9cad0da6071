"""Parametrizes `rule_name` and `rule_case` over the library, or over the rules of `--rule`."""

import functools

import pytest

from optdsl import std
from tests.library import catalog
from tests.support.backend_configs import ALL_BACKENDS

_RULE_TEST_FILES = {"test_references.py", "test_properties.py", "test_backends.py"}


@functools.cache
def _select_rules(option):
    names = sorted(catalog.select_rules(option.split(","))) if option else std
    return [name for name in names if std[name].kind in ("optimizer", "transform")]


def _select_configs(config):
    configs = {backend_config.backend: backend_config for backend_config in ALL_BACKENDS[1:]}
    if not config.getoption("backend"):
        return [] if config.getoption("rule") else list(configs.values())
    names = config.getoption("backend").split(",")
    if not configs.keys() >= set(names):
        raise pytest.UsageError(f"--backend takes {', '.join(configs)}, not {names}")
    return [configs[name] for name in names]


def _make_parameter(value, rule_name, is_exhaustive=False):
    # The tests of one rule run consecutively in one process, and so share its lowerings.
    marks = [pytest.mark.xdist_group(rule_name), *[pytest.mark.exhaustive] * is_exhaustive]
    return pytest.param(value, id=str(value), marks=marks)


def pytest_ignore_collect(collection_path, config):
    is_narrowed = config.getoption("rule") or config.getoption("backend")
    if is_narrowed and collection_path.name.startswith("test_"):
        names = _RULE_TEST_FILES if config.getoption("rule") else {"test_backends.py"}
        return collection_path.name not in names or None
    return None


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption("rule")
    rules = _select_rules(option)
    if "rule_name" in metafunc.fixturenames:
        optimizers = [name for name in rules if std[name].kind == "optimizer"]
        metafunc.parametrize("rule_name", [_make_parameter(name, name) for name in optimizers])
    if "rule_case" in metafunc.fixturenames:
        cases = {str(case): (case, name) for name in rules for case in catalog.get_cases(name)}
        metafunc.parametrize("rule_case", [_make_parameter(*pair) for pair in cases.values()])
    if "backend_rule_name" in metafunc.fixturenames:
        parameters = [
            _make_parameter(name, name, not (option or name in catalog.SAMPLED_RULES))
            for name in rules
            if catalog.get_cases(name)
        ]
        metafunc.parametrize("backend_rule_name", parameters)
        metafunc.parametrize("config", _select_configs(metafunc.config), ids=str)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def get_rule_name(item):
        mark = item.get_closest_marker("xdist_group")
        return mark.args[0] if mark and item.path.name in _RULE_TEST_FILES else None

    if config.getoption("rule"):
        # A test that has no backend to run on is collected once, with a `skip` mark.
        items[:] = [x for x in items if get_rule_name(x) and not x.get_closest_marker("skip")]
    indices = [index for index, item in enumerate(items) if get_rule_name(item)]
    ordered = sorted((items[index] for index in indices), key=get_rule_name)
    for index, item in zip(indices, ordered, strict=True):
        items[index] = item
