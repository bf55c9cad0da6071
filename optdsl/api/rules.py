"""`Rule`, a declaration as a Python callable, and `Rules`, the namespace of a file's rules."""

__lazy_modules__ = ["optdsl.inspection.python_signature"]

import os
import sys
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from optdsl import compiler
from optdsl.api.display import render_latex
from optdsl.api.initializer import Initializer
from optdsl.api.optimizer import Optimizer
from optdsl.api.schedule import Schedule
from optdsl.api.transform import Transform
from optdsl.arrays.lookup import get_adapter
from optdsl.diagnostics.errors import (
    Error,
    OptdslWarning,
    RuleError,
    make_lookup_error,
    make_unknown_argument_error,
)
from optdsl.diagnostics.peers.arguments import AMBIGUOUS_POSITIONS
from optdsl.diagnostics.render import render_diagnostics
from optdsl.diagnostics.suggestions import suggest_rule
from optdsl.inspection.python_signature import build_signature
from optdsl.runtime.settings.group_keys import PredicateTable
from optdsl.runtime.settings.hyperparameters import Hyperparameters
from optdsl.runtime.settings.options import Options, list_option_names
from optdsl.runtime.settings.values import (
    HyperparameterValue,
    normalize_argument_name,
    validate_value,
)

if TYPE_CHECKING:
    from inspect import Signature


class Rule:
    """Creates an optimizer, transform, initializer or schedule from arguments and options."""

    def __init__(self, definition: compiler.Definition) -> None:
        self.definition = definition
        self.name = self.__name__ = definition.declaration.name.text
        self.kind = definition.declaration.kind
        self.__doc__ = definition.declaration.doc
        self._arguments = {a.name: a for a in compiler.list_rule_arguments(definition)}

    def __repr__(self) -> str:
        return f"<{self.kind} {self.signature}>"

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Makes `help` present the rule as a function, with its signature."""
        return self

    @property
    def __signature__(self) -> "Signature":
        positional_count = self._get_positional_limit()[0]
        has_options = bool(list_option_names(self.kind)) if self.kind != "def" else False
        return build_signature(self._arguments.values(), positional_count, has_options)

    def _repr_latex_(self) -> str:
        return render_latex(self.definition)

    @property
    def signature(self) -> str:
        """The rule's name and arguments, with their defaults as they are written."""
        arguments = [
            name + (f"={argument.default_source}" if argument.default_source else "")
            for name, argument in self._arguments.items()
        ]
        return f"{self.name}({', '.join(arguments)})"

    def __call__(self, /, *positional: Any, **keywords: Any) -> Any:
        if self.kind == "def":
            raise Error(f"`{self.name}` is a `def`, which only other rules can call")
        # An argument hides an option whose name is not reserved.
        option_names = (
            name for name in list_option_names(self.kind) if name not in self._arguments
        )
        option_values = {name: keywords.pop(name) for name in option_names if name in keywords}
        self._reject_peer_call(positional)
        arguments = self._bind_arguments(positional, keywords)
        inner_optimizers = {
            name: value for name, value in arguments.items() if isinstance(value, Optimizer)
        }
        groups = option_values.pop("param_groups", None)
        hyperparameters = self._build_hyperparameters(arguments, inner_optimizers)
        hyperparameters = hyperparameters.add_groups({} if groups is None else groups)
        options = Options().replace_values(**_merge_options(inner_optimizers) | option_values)
        hyperparameters.validate_values()
        match self.kind:
            case "transform":
                return Transform(hyperparameters, options)
            case "initializer":
                return Initializer(hyperparameters, options)
            case "schedule":
                return Schedule(hyperparameters)
        optimizer = Optimizer(hyperparameters, options)
        for name, inner in inner_optimizers.items():
            inner.register_wrapper(optimizer, f"{name}.")
        return optimizer

    def _reject_peer_call(self, positional: tuple[Any, ...]) -> None:
        """Raise for positional arguments that follow the conventions of MLX or PyTorch."""
        if not positional:
            return
        first, name = positional[0], self.name
        actual = f"its first argument has type {type(first).__name__}"
        if self.kind == "optimizer" and _is_parameter_collection(first):
            advice = "remove it, and call `optimizer.update(model, gradients)` at each step"
            if sys.modules.get("torch"):
                advice += f", or in PyTorch write `optdsl.torch.Optimizer(params, {name}(...))`"
            raise Error(
                f"`{name}` takes hyperparameters, not the model's parameters, but {actual};"
                f" {advice}"
            )
        if self.kind == "initializer" and get_adapter(first) and first.size > 1:
            raise Error(
                f"`{name}` takes hyperparameters, not the array to initialize, but {actual};"
                f" write `weight = {name}(...)(weight)`"
            )
        index, conflict = self._get_positional_limit()
        if conflict and index < len(positional):
            argument = list(self._arguments)[index]
            raise Error(
                f"`{name}` takes `{argument}` and later arguments by keyword only, because"
                f" {conflict} at that position; got the positional value {positional[index]!r:.100}"
            )

    def _get_positional_limit(self) -> tuple[int, str]:
        """Return how many arguments may be positional, and the reason if that is not all."""
        limits = AMBIGUOUS_POSITIONS if _is_standard_rule(self.definition) else {}
        return limits.get(self.name, (len(self._arguments), ""))

    def _bind_arguments(
        self, positional: tuple[Any, ...], keywords: Mapping[str, Any]
    ) -> dict[str, Any]:
        if len(positional) > len(self._arguments):
            raise Error(f"`{self.signature}` cannot take {len(positional)} arguments")
        arguments = dict(zip(self._arguments, positional, strict=False))
        for keyword, value in keywords.items():
            if (name := normalize_argument_name(keyword)) in arguments:
                raise Error(f"`{self.name}` is given `{name}` twice")
            arguments[name] = value
        return arguments

    def _build_hyperparameters(
        self, arguments: Mapping[str, Any], inner_optimizers: Mapping[str, Optimizer]
    ) -> Hyperparameters:
        definitions, values = {"": self.definition}, dict[str, HyperparameterValue]()
        groups: dict[str, dict[str, HyperparameterValue]] = {}
        table, group_options = PredicateTable({}), dict[str, dict[str, Any]]()
        for name, inner in inner_optimizers.items():
            declared = self._arguments.get(name)
            if self.kind != "optimizer" or not declared or declared.literal_default is not None:
                raise Error(f"`{name}` of `{self.name}` cannot be an optimizer")
            if inner.step > 0:
                raise Error(f"`{name}` of `{self.name}` is an optimizer that has already run")
            definitions |= _prefix_keys(name, inner.hyperparameters.definitions)
            values |= _prefix_keys(name, inner.hyperparameters.values)
            for glob, overrides in inner.hyperparameters.groups.items():
                predicate = inner.hyperparameters.predicates.get(glob)
                group = table.add_predicate(predicate) if predicate else glob
                groups.setdefault(group, {}).update(_prefix_keys(name, overrides))
                if options := inner.hyperparameters.group_options.get(glob):
                    group_options.setdefault(group, {}).update(options)
        for name, declared in self._arguments.items():
            if name in arguments and name not in inner_optimizers:
                values[name] = validate_value(declared, arguments[name])
                if name in compiler.list_optimizer_arguments(self.definition):
                    raise Error(f"`{name}` of `{self.name}` must be an optimizer, as in std.sgd()")
            elif name not in arguments and declared.literal_default is not None:
                values[name] = declared.literal_default
        hyperparameters = Hyperparameters(
            definitions, values, groups, table.predicates, group_options
        )
        # A wrapper's call may also set the arguments of the optimizers that it wraps.
        for name in arguments.keys() - self._arguments.keys():
            if name not in hyperparameters.aliases:
                candidates = [*hyperparameters.aliases, *list_option_names(self.kind)]
                message = f"`{self.name}` has no argument `{name}`"
                standard_rules = [
                    definition.declaration.name.text
                    for definition in definitions.values()
                    if _is_standard_rule(definition)
                ]
                raise make_unknown_argument_error(message, name, candidates, standard_rules)
            hyperparameters = hyperparameters.replace_value(name, arguments[name])
        for name, declared in self._arguments.items():
            if name not in arguments and declared.default_source is None:
                raise Error(f"`{self.signature}` needs `{name}`")
        return hyperparameters


def _is_standard_rule(definition: compiler.Definition) -> bool:
    return compiler.find_library_definition(definition.declaration.name.text) is definition


def _is_parameter_collection(value: object) -> bool:
    """Whether `value` is a model or a tree. A model is callable, so it could pass as a schedule."""
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) or getattr(item, "ndim", 0) for item in value)
    is_container = isinstance(value, Mapping | Iterator)
    return is_container or callable(getattr(type(value), "parameters", None))


def _prefix_keys(argument_name: str, mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{argument_name}.{key}": value for key, value in mapping.items()}


def _merge_options(optimizers: Mapping[str, Optimizer]) -> dict[str, Any]:
    """Return the options that a wrapper inherits from the optimizers that it wraps."""
    options: dict[str, Any] = {}
    for optimizer in optimizers.values():
        for name, value in optimizer.options.get_overrides().items():
            if options.setdefault(name, value) != value:
                raise Error(
                    f"the wrapped optimizers disagree on `{name}`: {options[name]!r} and {value!r}"
                )
    return options


class Rules:
    """Has one attribute for each declaration of a file, or of the standard library."""

    def __init__(self, module: compiler.Module | None = None) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Rule:
        if name.startswith("__"):
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, name: str) -> Rule:
        return get_rule(name, self._module)

    def __iter__(self) -> Iterator[str]:
        return iter(self._module.definitions if self._module else compiler.list_library_names())

    def __dir__(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        return f"<rules {', '.join(self)}>"


def get_rule(
    name: str,
    module: compiler.Module | None,
    suggested_kinds: Collection[compiler.DeclarationKind] = (),
    include_library: bool = False,
) -> Rule:
    """Look up a rule in `module`, or in the standard library if `module` is None.

    If there is none, the error suggests only rules of `suggested_kinds`, which defaults to all.
    """
    local_definitions = module.definitions if module else {}
    include_library |= module is None

    def find_definition(candidate: str) -> compiler.Definition | None:
        if candidate in local_definitions or not include_library:
            return local_definitions.get(candidate)
        return compiler.find_library_definition(candidate)

    def has_suggested_kind(candidate: str) -> bool:
        definition = find_definition(candidate)
        assert definition
        return not suggested_kinds or definition.declaration.kind in suggested_kinds

    name = unicodedata.normalize("NFKC", str(name))
    if definition := find_definition(name):
        return Rule(definition)
    library_names = compiler.list_library_names() if include_library else []
    hint = suggest_rule(name, list(local_definitions), library_names, has_suggested_kind)
    origin = f"`{module.source.name}` has" if module else "the standard library has"
    message = f"{'there is' if module and include_library else origin} no rule `{name}`"
    raise make_lookup_error(message, hint, [*local_definitions, *library_names])


def load(path: str | os.PathLike[str]) -> Rules:
    """Return the rules of a file. Raises `RuleError` with all of its independent errors."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"`load` takes a path, not {type(path).__name__}")
    return _validate_module(compiler.load_file(path))


def loads(text: str) -> Rules:
    """Return the rules in a string. Its `use` paths are relative to the working directory."""
    if not isinstance(text, str):
        raise Error(f"`loads` takes a string, not {type(text).__name__}")
    return _validate_module(compiler.load_text(text))


def _validate_module(module: compiler.Module) -> Rules:
    if errors := compiler.find_definite_errors(module):
        raise RuleError(errors)
    if module.warnings:
        warnings.warn("\n" + render_diagnostics(module.warnings), OptdslWarning, stacklevel=3)
    return Rules(module)


std = Rules()
