"""Every optimizer, wrapper and transform against the recordings of its cases, on NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.library import catalog
from tests.library.comparison import (
    NUMPY_CONFIG,
    assert_matches_reference,
    build_case_optimizer,
    find_untested_arguments,
    run_optimizer,
)


def test_float64_matches_reference(rule_case):
    assert_matches_reference(rule_case, NUMPY_CONFIG, np.float64)


@pytest.mark.exhaustive
def test_float32_matches_reference(rule_case):
    assert_matches_reference(rule_case, NUMPY_CONFIG, np.float32)


def test_float32_matches_reference_with_most_arguments(rule_name):
    assert_matches_reference(catalog.get_representative_case(rule_name), NUMPY_CONFIG, np.float32)


@pytest.mark.parametrize("module_name", catalog.CASE_MODULES)
def test_recorded_keys_match_cases(module_name):
    cases = catalog.CASE_MODULES[module_name].CASES
    assert sorted(catalog.load_recording(module_name)) == sorted(map(str, cases))


def test_cases_cover_defaults_and_all_arguments(rule_name):
    calls = [catalog.get_rule_arguments(case, rule_name) for case in catalog.get_cases(rule_name)]
    traits = catalog.get_traits(rule_name)
    assert {} in calls or (calls and "default_case" in traits.exemptions)
    assert set(find_untested_arguments(rule_name, calls)) == set(traits.unrecorded_arguments)


def test_weight_changes_far_exceed_float32_tolerance(rule_name):
    case = catalog.get_representative_case(rule_name)
    first, _, last, _ = catalog.get_recorded_weights(case)
    assert np.nanmedian(abs(last - first)) > 100 * case.float32_tolerance


@pytest.mark.exhaustive
def test_numeric_arguments_accept_schedules(rule_name):
    def replace_numbers(arguments):
        return arguments | {
            name: lambda t, value=value: value
            for name, value in arguments.items()
            if type(value) in (int, float)
            and name not in catalog.get_traits(rule_name).constant_arguments
        }

    case = catalog.get_representative_case(rule_name)
    wrappers = [(name, replace_numbers(x) if name == rule_name else x) for name, x in case.wrappers]
    arguments = case.arguments if wrappers else replace_numbers(case.arguments)
    scheduled = replace(case, arguments=arguments, wrappers=wrappers)
    actual = run_optimizer(
        case, build_case_optimizer(scheduled, backend="numpy", seed=0), NUMPY_CONFIG, np.float64
    )
    np.testing.assert_allclose(
        actual, catalog.get_recorded_weights(case), rtol=0, atol=case.float64_tolerance
    )
