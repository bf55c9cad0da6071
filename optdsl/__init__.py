"""A compiler from optimizer, initializer and schedule rules to fused array updates."""

# Each name is imported at its first use, so that a program pays only for what it uses.
__lazy_modules__ = [
    "optdsl.api.initializer",
    "optdsl.api.joined_schedule",
    "optdsl.api.optimizer",
    "optdsl.api.parameters",
    "optdsl.api.rules",
    "optdsl.api.schedule",
    "optdsl.api.stability",
    "optdsl.api.trace",
    "optdsl.api.transform",
    "optdsl.experiments.api",
    "optdsl.inspection.trace.table",
    "optdsl.integrations.ipython",
]

from optdsl.api.initializer import Initializer
from optdsl.api.joined_schedule import join_schedules
from optdsl.api.optimizer import Optimizer
from optdsl.api.parameters import Parameters
from optdsl.api.rules import Rule, Rules, load, loads
from optdsl.api.schedule import Schedule
from optdsl.api.stability import stability
from optdsl.api.trace import trace
from optdsl.api.transform import Transform
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.diagnostics.errors import Error, OptdslWarning, RuleError
from optdsl.experiments.api import race, tune
from optdsl.inspection.trace.table import Trace
from optdsl.integrations.ipython import load_ipython_extension as load_ipython_extension

# Importing `typing` for this constant would slow down `import optdsl`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from optdsl.std import _library as std
else:
    from optdsl.api.rules import std

__all__ = [
    "Diagnostic",
    "Error",
    "Initializer",
    "OptdslWarning",
    "Optimizer",
    "Parameters",
    "Rule",
    "RuleError",
    "Rules",
    "Schedule",
    "Trace",
    "Transform",
    "join_schedules",
    "load",
    "loads",
    "race",
    "stability",
    "std",
    "trace",
    "tune",
]
