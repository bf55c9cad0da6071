"""Runs cases on their references, in float64, and updates the files in `recordings/`.

    python -m tests.library.record NAME...

A name is a rule, or a module in `cases/`, with or without `.py`. The command runs none of optdsl's
rules. It prints each argument that has no effect on its case, and so is not tested by it.

The references are not among the project's dependencies. A case needs only its own:

    pip install torch optax==0.2.9 scipy pytorch_optimizer==4.1.2 heavyball==3.2.1 timm \\
        schedulefree==1.4.1 emerging_optimizers==0.3.0 galore_torch apollo_torch adam_mini einops \\
        dadaptation

`cases/core.py` was recorded with torch 2.13.0, jax 0.10.2, timm 1.0.32 and mlx 0.32.5, and with
adamp 0.3.0, madgrad 1.3, torch-optimi 0.3.3 and torch-optimizer 0.3.0.
"""

import importlib
import sys
import traceback
from dataclasses import replace

import numpy as np

from tests.library import catalog

_CORE_RUNNERS = {"formula": "core_formulas", "mlx": "core_mlx", "optax": "core_optax"}


def run_case(case):
    if isinstance(case.reference, str):
        runner = _CORE_RUNNERS.get(case.reference, "core_torch")
        return importlib.import_module(f"tests.library.references.{runner}").run_case(case)
    return case.reference.run_case(case)


def find_ineffective_arguments(case, weights):
    """Yield the arguments that do not affect the reference's result."""
    for name in case.arguments:
        other_arguments = {key: value for key, value in case.arguments.items() if key != name}
        try:
            other_weights = run_case(replace(case, arguments=other_arguments))
        except Exception:  # The reference requires the argument.
            continue
        if np.allclose(other_weights, weights, rtol=0, atol=1e-8):
            yield name


def record_module(module_name, rules):
    """Record the cases of `rules`, and drop keys without a case. Return the failure count."""
    cases, previous = catalog.CASE_MODULES[module_name].CASES, catalog.load_recording(module_name)
    selected = [case for case in cases if rules.intersection(case.tested_rules)]
    recording = {key: previous[key] for key in map(str, cases) if key in previous}
    failure_count = 0
    for case in selected:
        try:
            weights = recording[str(case)] = run_case(case)
        except Exception:
            print(f"{case}: the reference failed\n{traceback.format_exc(limit=-4)}")
            failure_count += 1
            continue
        if not np.isfinite(weights).all():
            print(f"{case}: the reference's weights are not finite")
        if ineffective := list(find_ineffective_arguments(case, weights)):
            print(f"{case}: no effect from {', '.join(ineffective)}")
    if selected:
        np.savez_compressed(catalog.get_recording_path(module_name), **recording)
        print(f"{module_name}: recorded {len(selected) - failure_count} of {len(selected)} cases")
    return failure_count


def main(names):
    rules = catalog.select_rules(names)
    if unknown := [rule for rule in rules if not catalog.get_cases(rule)]:
        sys.exit(f"no module in tests/library/cases has a case for {', '.join(unknown)}")
    if not rules:
        sys.exit(__doc__)
    named_modules = set(map(catalog.find_module_name, names))
    module_names = catalog.CASE_MODULES if None in named_modules else sorted(named_modules)
    sys.exit(1 if sum(record_module(name, rules) for name in module_names) else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
