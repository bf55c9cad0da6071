"""Matches the calls of a saved rule with those of a rule that has other optional wrappers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from optdsl.compiler import Definition, list_rule_arguments
from optdsl.compiler.wrapper_features import OptionalWrapper, analyze_wrapper
from optdsl.diagnostics.errors import Error
from optdsl.diagnostics.render import escape_unprintable
from optdsl.runtime.settings.hyperparameters import Hyperparameters

_MAX_RULE_LENGTH = 2000


@dataclass(frozen=True)
class RuleCall:
    """A rule and the optimizers that it wraps, as in the text `clipped(adamw)`."""

    name: str
    children: list["RuleCall"] = field(default_factory=list)

    def iter_names(self) -> Iterator[str]:
        stack = [self]
        while stack:
            yield (call := stack.pop()).name
            stack += call.children


@dataclass(frozen=True)
class AlignedCall:
    """A call of either rule or both. A prefix is that of its labels, such as `inner/`."""

    saved_prefix: str
    prefix: str
    children: list["AlignedCall"]
    added: OptionalWrapper | None = None
    removed: OptionalWrapper | None = None

    def iter_calls(self) -> Iterator["AlignedCall"]:
        yield self
        for child in self.children:
            yield from child.iter_calls()


class RuleAlignment:
    def __init__(self, saved_rule: str, hyperparameters: Hyperparameters) -> None:
        """Raise unless the rules differ only in optional wrappers."""
        self.saved_rule, self.hyperparameters = saved_rule, hyperparameters
        if not (saved := _parse_rule(saved_rule)):
            raise self.make_error()
        self.root = self._align_calls(saved, "", "")
        calls = (call for call in self.root.iter_calls() if not call.added)
        self._calls = sorted(calls, key=lambda call: -len(call.saved_prefix))

    def find_call(self, saved_label: str) -> AlignedCall:
        """Return the innermost saved call that contains the state `saved_label`."""
        return next(call for call in self._calls if saved_label.startswith(call.saved_prefix))

    def rename_key(self, saved_key: str) -> str | None:
        """Return the key of a saved argument, or None if it belongs to a removed wrapper."""
        call = self.find_call(saved_key.replace(".", "/"))
        name = saved_key[len(call.saved_prefix) :]
        return None if call.removed else call.prefix.replace("/", ".") + name

    def get_definition(self, prefix: str) -> Definition:
        return self.hyperparameters.definitions[prefix.replace("/", ".")]

    def make_error(self, reason: str = "") -> Error:
        return Error(
            f"the state is for rule `{escape_unprintable(self.saved_rule[:200])}`;"
            f" expected `{self.hyperparameters.name}`{reason and f': {reason}'}"
        )

    def _align_calls(self, saved: RuleCall, saved_prefix: str, prefix: str) -> AlignedCall:
        definition, arguments = self.get_definition(prefix), self._list_wrapped_arguments(prefix)
        name = definition.declaration.name.text
        if saved.name == name and len(saved.children) == len(arguments):
            children = [
                self._align_calls(child, f"{saved_prefix}{argument}/", f"{prefix}{argument}/")
                for child, argument in zip(saved.children, arguments, strict=True)
            ]
            return AlignedCall(saved_prefix, prefix, children)
        added = analyze_wrapper(definition) if len(arguments) == 1 else None
        removed = self._analyze_saved_wrapper(saved.name) if len(saved.children) == 1 else None
        names = {
            inner.declaration.name.text
            for key, inner in self.hyperparameters.definitions.items()
            if key.startswith(prefix.replace("/", "."))
        }
        # A wrapper that both rules have should be matched, above all one that has counters.
        if added and removed:
            added_rank = name in saved.iter_names(), added.is_conditional
            if added_rank < (saved.name in names, removed.is_conditional):
                removed = None
        if removed:
            child = self._align_calls(
                saved.children[0], f"{saved_prefix}{removed.argument}/", prefix
            )
            return AlignedCall(saved_prefix, prefix, [child], removed=removed)
        if added:
            child = self._align_calls(saved, saved_prefix, f"{prefix}{added.argument}/")
            return AlignedCall(saved_prefix, prefix, [child], added=added)
        if not (arguments or saved.children):
            raise self.make_error()
        wrapper = name if arguments and (saved.name in names or not saved.children) else saved.name
        raise self.make_error(
            f"`{wrapper}` cannot be added or removed, because it has a state or does not call one"
            " optimizer once"
        )

    def _list_wrapped_arguments(self, prefix: str) -> list[str]:
        names = (argument.name for argument in list_rule_arguments(self.get_definition(prefix)))
        definitions, key_prefix = self.hyperparameters.definitions, prefix.replace("/", ".")
        return [name for name in names if f"{key_prefix}{name}." in definitions]

    def _analyze_saved_wrapper(self, name: str) -> OptionalWrapper | None:
        """If its declaration is not loaded, the saved labels must show that it has no state."""
        modules = [definition.module for definition in self.hyperparameters.definitions.values()]
        local_definitions = (module.definitions.get(name) for module in modules)
        definition = next(filter(None, local_definitions), None) or modules[0].resolve_name(name)
        return analyze_wrapper(definition) if definition else OptionalWrapper()


def _parse_rule(text: str) -> RuleCall | None:
    """Parse a result of `Hyperparameters.name`, or return None."""
    if len(text) > _MAX_RULE_LENGTH or text.count("(") > 100:
        return None
    stack = [root := RuleCall("")]
    for token in re.findall(r"[^(), ]+|[()]", text):
        if token == "(" and stack[-1].children:
            stack.append(stack[-1].children[-1])
        elif token == ")" and len(stack) > 1:
            stack.pop()
        elif token.isidentifier():
            stack[-1].children.append(RuleCall(token))
        else:
            return None
    return root.children[0] if len(stack) == len(root.children) == 1 else None
