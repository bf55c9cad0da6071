"""Checks a step's arrays, and the settings that apply to them."""

from optdsl.runtime.validation.arrays import (
    MAX_ELEMENT_COUNT,
    build_parameter_specs,
    check_dense,
    check_distinct_addresses,
    check_writable,
    describe_parameter,
    get_input_dtype,
    validate_float_array,
    validate_matching_array,
)
from optdsl.runtime.validation.settings import ModelParameters, check_assignment, check_globs

__all__ = [
    "MAX_ELEMENT_COUNT",
    "ModelParameters",
    "build_parameter_specs",
    "check_assignment",
    "check_dense",
    "check_distinct_addresses",
    "check_globs",
    "check_writable",
    "describe_parameter",
    "get_input_dtype",
    "validate_float_array",
    "validate_matching_array",
]
