"""Validates the entries `format`, `rule` and `step` of a state tree or a state dict."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from optdsl.arrays.lookup import get_adapter
from optdsl.arrays.numpy_adapter import NUMPY
from optdsl.diagnostics.errors import Error
from optdsl.runtime.state.tree import FORMAT, escape_name, split_rule_text, unescape_name

HEADER_KEYS = ("format", "rule", "step")
SUPPORTED_FORMATS = range(1, FORMAT + 1)


def describe_unsupported_format(version: object) -> str:
    is_newer = str(version).isdecimal() and int(str(version)) > FORMAT
    supported = " or ".join(map(str, SUPPORTED_FORMATS))
    hint = "; upgrade optdsl" if is_newer else ""
    return f"the state has format {version}; expected format {supported}{hint}"


class Header(NamedTuple):
    entries: dict[str, Any]
    """As a state tree of the current format has them."""
    rule: str
    is_format_1: bool


def parse_header(rule: str, tree: Any) -> Header:
    """`rule` is assumed if the name is the value of a traced array."""
    if not isinstance(tree, Mapping) or not (adapter := get_adapter(tree.get("format"))):
        raise Error("this is not the state of an optdsl optimizer: it has no array `format`")
    header = {key: tree.get(key) for key in HEADER_KEYS}
    arrays, text = dict(header), None
    if isinstance(header["rule"], Mapping) and len(header["rule"]) == 1:
        ((key, arrays["rule"]),) = header["rule"].items()
        text = unescape_name(str(key))
    missing_keys = [key for key in HEADER_KEYS if not get_adapter(arrays[key])]
    is_traced = not missing_keys and adapter.is_traced(list(arrays.values()))
    # `format` is checked first, because another format may differ in every other entry.
    version = FORMAT if is_traced else NUMPY.convert_array(header["format"]).tolist()
    if version not in SUPPORTED_FORMATS:
        raise Error(describe_unsupported_format(version))
    if missing_keys:
        raise Error(f"the state is missing the array `{missing_keys[0]}`")
    is_format_1 = text is None and (is_traced or version == 1)
    if text is None:
        # A state dict, and a tree of format 1, have the text as the array's value.
        data = rule.encode() if is_traced else NUMPY.convert_array(arrays["rule"]).tobytes()
        text = data.decode(errors="replace")
        header["format"] = adapter.convert_array(np.array(FORMAT, np.int32))
        header["rule"] = {escape_name(text): adapter.convert_array(np.zeros(0, np.uint8))}
    if not is_traced:
        step = NUMPY.convert_array(header["step"])
        if step.shape or step.dtype != np.int32 or step < 0:
            raise Error(f"the state's `step` is {step!r}; expected a non-negative int32 scalar")
    return Header(header, split_rule_text(text)[0], is_format_1)
