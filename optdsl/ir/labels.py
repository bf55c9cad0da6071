"""The prefixes of the labels that the runtime treats specially. No call has such a name."""

GLOBAL_PREFIX = "(global)/"
"""A state or counter of the whole model. Each parameter stores a replica, and all are equal."""
METRIC_PREFIX = "(metric)/"
"""The latest value of a `metric`. It is not part of a checkpoint."""
OVERRIDE_PREFIX = "(override)/"
"""The latest value that a wrapper has passed for the argument whose key follows."""
REGISTER_PREFIX = "register-"
"""A value that passes between the substeps of one update. The state does not keep it."""
SIBLING_PREFIX = "sibling-"
"""An input that is another parameter, whose name ends with the component that follows."""


def is_global_label(label: str) -> bool:
    return label.startswith(GLOBAL_PREFIX)


def is_metric_label(label: str) -> bool:
    return label.startswith(METRIC_PREFIX)


def format_override_label(argument_key: str) -> str:
    """MLX's `tree_unflatten` splits keys at dots, so a label has none."""
    return OVERRIDE_PREFIX + argument_key.replace(".", "/")
