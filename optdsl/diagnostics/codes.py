"""Diagnostic codes. The meaning of a code is stable across releases."""

from enum import StrEnum


class Code(StrEnum):
    # E0xx: reading and parsing.
    SYNTAX = "E001"
    BAD_CHARACTER = "E002"
    UNCLOSED = "E003"
    INDENTATION = "E004"
    MIXED_PIPE = "E005"
    NOT_UTF8 = "E006"
    USE_UNREADABLE = "E010"
    USE_CYCLE = "E011"
    LIMIT = "E090"

    # E1xx: names, calls and statement placement, independent of arguments and shapes.
    UNKNOWN_NAME = "E101"
    UNKNOWN_FUNCTION = "E102"
    RESERVED_NAME = "E103"
    DUPLICATE = "E104"
    NOT_VISIBLE = "E105"
    READ_ONLY = "E106"
    MISPLACED_STATEMENT = "E107"
    FORBIDDEN_CALL = "E108"
    BAD_ARGUMENTS = "E109"
    UNPACKING = "E110"
    RECURSION = "E111"
    BAD_RETURN = "E112"
    UNREACHABLE = "E113"
    REQUIRE_READS = "E114"
    NO_FIRST_ARGUMENT = "E115"
    OPTIMIZER_AS_VALUE = "E116"
    RESULT_DROPPED = "E117"

    # E2xx: binding times (compile time or run time). Detected during inlining.
    SET_ON_ONE_PATH = "E201"
    STATE_UNDER_CONDITION = "E202"
    REQUIRE_AT_RUN_TIME = "E203"
    STATE_UNDER_TENSOR_CONDITION = "E204"
    NOT_STATIC = "E205"
    EVALUATE_READS = "E206"
    INPUT_CONFLICT = "E207"
    NOT_GLOBAL = "E208"

    # E3xx: types and shapes, for specific arguments and a specific parameter.
    WRONG_KIND = "E301"
    SHAPE_MISMATCH = "E302"
    NOT_A_MATRIX = "E303"
    MISSING_AXIS = "E304"
    BAD_COUNT = "E305"
    NOT_SET = "E306"
    NO_RETURN = "E307"
    REQUIRE_FAILED = "E308"
    INDIVISIBLE = "E309"
    OUT_OF_RANGE = "E310"
    MISSING_SIBLING = "E311"

    # W0xx: warnings.
    UNUSED_VALUE = "W001"
    UNUSED_ARGUMENT = "W002"
    STATE_NEVER_UPDATED = "W003"
    PARAM_NEVER_CHANGED = "W004"
