"""The compiler's facade: load, validate, specialize, plan and emit.

The runtime and the API reach the front end, the passes and the planner only through these names.
"""

from optdsl.compiler.argument_usage import analyze_argument
from optdsl.compiler.emit import TARGETS, emit_source
from optdsl.compiler.fingerprint import compute_fingerprint
from optdsl.compiler.finite_check import MAX_STATUS, STATUS_LABEL, CheckedRule
from optdsl.compiler.requirements import add_nan_on_failure, build_requirement_program
from optdsl.compiler.signature import (
    RuleArgument,
    list_declared_inputs,
    list_defaulted_inputs,
    list_optimizer_arguments,
    list_rule_arguments,
)
from optdsl.compiler.specialize import (
    list_state_nodes,
    make_skippable,
    plan_model,
    report_failed_requirement,
    specialize_rule,
)
from optdsl.compiler.validate import find_definite_errors, find_probable_errors
from optdsl.frontend.lowering.lower import check_arguments, evaluate_defaults
from optdsl.frontend.lowering.request import (
    ROLES,
    InlinedCall,
    Invocation,
    Layout,
    LoweredRule,
    NumericArgument,
    ParameterSpec,
    Role,
    SiblingSpec,
)
from optdsl.frontend.nested_lists import ListArgument, find_list_excess
from optdsl.frontend.semantic.modules import (
    LIBRARY_DIRECTORY,
    Definition,
    Module,
    find_library_definition,
    list_library_names,
    load_file,
    load_text,
)
from optdsl.frontend.syntax.ast import DeclarationKind
from optdsl.passes.pipeline import PassOptions
from optdsl.passes.step_guard import STEP_ENABLED

__all__ = [
    "LIBRARY_DIRECTORY",
    "MAX_STATUS",
    "ROLES",
    "STATUS_LABEL",
    "STEP_ENABLED",
    "TARGETS",
    "CheckedRule",
    "DeclarationKind",
    "Definition",
    "InlinedCall",
    "Invocation",
    "Layout",
    "ListArgument",
    "LoweredRule",
    "Module",
    "NumericArgument",
    "ParameterSpec",
    "PassOptions",
    "Role",
    "RuleArgument",
    "SiblingSpec",
    "add_nan_on_failure",
    "analyze_argument",
    "build_requirement_program",
    "check_arguments",
    "compute_fingerprint",
    "emit_source",
    "evaluate_defaults",
    "find_definite_errors",
    "find_library_definition",
    "find_list_excess",
    "find_probable_errors",
    "list_declared_inputs",
    "list_defaulted_inputs",
    "list_library_names",
    "list_optimizer_arguments",
    "list_rule_arguments",
    "list_state_nodes",
    "load_file",
    "load_text",
    "make_skippable",
    "plan_model",
    "report_failed_requirement",
    "specialize_rule",
]
