"""Every optimizer and wrapper of the library, exported, against its recorded trajectories."""

from dataclasses import replace

import numpy as np
import pytest

from optdsl import std
from tests.inspection.torch_export.exported import ExportedRun, load_rules
from tests.library import catalog
from tests.library.comparison import build_case_optimizer, list_input_names
from tests.library.problem import DecayingSchedule, run_descent

SAMPLED_RULES = ("adamw", "adalite", "muon_adamw", "soap", "lbfgs", "accumulate", "hypergradient")
SCHEDULES = load_rules("schedule decaying(t, initial):\n    return initial / (1 + t / 4)")


def list_case_parameters():
    sampled = {str(catalog.get_representative_case(name)) for name in SAMPLED_RULES}
    return [
        pytest.param(
            case, id=str(case), marks=[pytest.mark.exhaustive] * (str(case) not in sampled)
        )
        for case in catalog.ALL_CASES
        if std[case.rule].kind == "optimizer"
    ]


def convert_schedules(arguments):
    return {
        name: SCHEDULES.decaying(value.initial) if isinstance(value, DecayingSchedule) else value
        for name, value in arguments.items()
    }


def run_exported_case(case, dtype):
    wrappers = [(name, convert_schedules(arguments)) for name, arguments in case.wrappers]
    converted = replace(case, arguments=convert_schedules(case.arguments), wrappers=wrappers)
    run = ExportedRun(build_case_optimizer(converted, seed=0), case.make_initial_params(dtype))
    input_names = list_input_names(case.rule, *case.tested_rules)

    def run_step(params, grads, inputs, t):
        def evaluate_closure():
            new_grads, new_inputs = case.compute_gradients(run.get_params(), t)
            run.set_gradients(new_grads)
            return new_inputs["loss"]

        inputs = {name: value for name, value in inputs.items() if name in input_names}
        return run.run_step(grads, evaluate_closure if "closure" in input_names else None, **inputs)

    return run_descent(case, run_step, lambda _: run.get_evaluation_params(), dtype)


@pytest.mark.parametrize("case", list_case_parameters())
def test_export_matches_recording(case):
    np.testing.assert_allclose(
        run_exported_case(case, np.float64),
        catalog.get_recorded_weights(case),
        rtol=0,
        atol=case.float64_tolerance,
        equal_nan=case.injects_non_finite,
    )
