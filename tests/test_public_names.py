"""The public names, which refactoring must not change."""

import pytest

import optdsl

EXPORTS = """
    Diagnostic Error Initializer OptdslWarning Optimizer Parameters Rule RuleError Rules Schedule
    Trace Transform join_schedules load loads race stability std trace tune
"""
MEMBERS = {
    "Optimizer": """
        apply apply_gradients evaluation_parameters explain hyper init init_state last_backend
        learning_rate load_state load_state_dict param_groups save_state state state_dict step
        update
    """,
    "Transform": "transform",
    "Initializer": "__call__ many sample",
    "Schedule": "__call__",
    "Parameters": "clamp clip_grad_norm copied copy_from copy_to initialize lerp share",
}


def test_exported_names():
    assert sorted(optdsl.__all__) == sorted(EXPORTS.split())
    assert set(optdsl.__all__) <= set(dir(optdsl))
    assert all(getattr(optdsl, name) is not None for name in optdsl.__all__)
    assert callable(optdsl.load_ipython_extension)


@pytest.mark.parametrize("class_name", MEMBERS)
def test_documented_members(class_name):
    assert set(MEMBERS[class_name].split()) <= set(dir(getattr(optdsl, class_name)))
