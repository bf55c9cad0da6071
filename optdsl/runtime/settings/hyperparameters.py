"""The immutable argument values of a rule, of the rules that it wraps, and of each group.

An argument of a wrapped optimizer has a dotted key, such as `inner.lr`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from optdsl.arrays.protocol import Array
from optdsl.compiler import (
    Definition,
    Invocation,
    ListArgument,
    NumericArgument,
    ParameterSpec,
    RuleArgument,
    analyze_argument,
    check_arguments,
    evaluate_defaults,
    list_rule_arguments,
    specialize_rule,
)
from optdsl.diagnostics.errors import Error, RuleError, make_unknown_argument_error
from optdsl.runtime.settings.group_keys import GroupPredicate, PredicateTable
from optdsl.runtime.settings.options import GROUP_OPTION_NAMES, validate_option
from optdsl.runtime.settings.values import (
    HyperparameterValue,
    TracedValue,
    collect_traced_arrays,
    normalize_argument_name,
    validate_value,
)
from optdsl.trees.glob_index import GlobIndex

type Globs = tuple[str, ...]
"""The groups of a parameter: the globs that its name matches, and the names of predicates."""

SAMPLE_PARAMETER = ParameterSpec("weight", (4, 3))


@dataclass(frozen=True)
class ResolvedArguments:
    """The arguments that apply to some parameters, as the compiler and a runner take them."""

    invocation: Invocation
    numeric_values: Mapping[str, float]
    schedules: Mapping[str, Callable[[Any], Any]]


@dataclass(frozen=True)
class Hyperparameters:
    definitions: Mapping[str, Definition]
    """The rules by the prefix of their arguments' keys, outermost first. Its prefix is empty."""
    values: Mapping[str, HyperparameterValue]
    groups: Mapping[str, Mapping[str, HyperparameterValue]] = field(default_factory=dict)
    """The overrides of `param_groups`, by glob or by the name of a predicate."""
    predicates: Mapping[str, GroupPredicate] = field(default_factory=dict)
    group_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each group that sets any of `GROUP_OPTION_NAMES`, their values."""

    def __reduce__(self) -> tuple[Any, ...]:
        groups = self.groups, self.predicates, self.group_options
        return Hyperparameters, (self.definitions, self.values, *groups)

    @cached_property
    def name(self) -> str:
        """Such as `accumulate(adamw)`."""
        return self._format_name("")

    @cached_property
    def signature(self) -> Mapping[str, RuleArgument]:
        """The arguments that are not optimizers, by key."""
        return {
            prefix + argument.name: argument
            for prefix, definition in self.definitions.items()
            for argument in list_rule_arguments(definition)
            if f"{prefix}{argument.name}." not in self.definitions
        }

    @cached_property
    def aliases(self) -> Mapping[str, str]:
        """For each name without a prefix, the key of the outermost argument that has it."""
        aliases: dict[str, str] = {}
        for key in sorted(self.signature, key=lambda key: key.count(".")):
            aliases.setdefault(key.rpartition(".")[2], key)
        return aliases

    @cached_property
    def glob_index(self) -> GlobIndex:
        return GlobIndex(glob for glob in self.groups if glob not in self.predicates)

    @cached_property
    def traced_arrays(self) -> list[Array]:
        tables = (self.values, *self.groups.values())
        return collect_traced_arrays(value for table in tables for value in table.values())

    def get_short_name(self, key: str) -> str:
        """Return the name without its prefix, unless that refers to another argument."""
        name = key.rpartition(".")[2]
        return name if self.aliases[name] == key else key

    def is_declared_unused(self, key: str) -> bool:
        """A leading underscore declares that the rule does not read an argument."""
        return self.signature[key].name.startswith("_")

    def format_call(self, prefix: str = "") -> str:
        """Return the call that would create these values."""
        arguments = []
        for name in self._list_argument_names(prefix):
            if (inner_prefix := f"{prefix}{name}.") in self.definitions:
                arguments.append(f"{name}={self.format_call(inner_prefix)}")
            elif prefix + name in self.values:
                arguments.append(f"{name}={self.values[prefix + name]!r}")
        return f"{self.definitions[prefix].declaration.name.text}({', '.join(arguments)})"

    def resolve_key(self, name: object) -> str:
        normalized = normalize_argument_name(name)
        if key := normalized if normalized in self.signature else self.aliases.get(normalized):
            return key
        raise make_unknown_argument_error(
            f"`{self.name}` has no argument `{name}`", name, self.aliases
        )

    def replace_value(
        self, name: object, value: object, glob: str | None = None
    ) -> Hyperparameters:
        """Return a copy with a new value, for the group `glob` or else for all parameters."""
        key = self.resolve_key(name)
        change = {key: validate_value(self.signature[key], value)}
        if glob is None:
            return self.replace_tables({**self.values, **change}, self.groups)
        return self.replace_tables(
            self.values, {**self.groups, glob: {**self.groups[glob], **change}}
        )

    def replace_tables(
        self,
        values: Mapping[str, HyperparameterValue],
        groups: Mapping[str, Mapping[str, HyperparameterValue]],
    ) -> Hyperparameters:
        """Return a copy with other validated values, for the same groups."""
        result = replace(self, values=values, groups=groups)
        # A value may change at every step, and these cached properties do not depend on it.
        for attribute in ("signature", "aliases", "glob_index"):
            vars(result)[attribute] = getattr(self, attribute)
        return result

    def restore_value(
        self, key: str, value: HyperparameterValue | None, glob: str | None
    ) -> Hyperparameters:
        """Like `replace_value`, but None removes the value, so that the default applies."""
        if value is not None:
            return self.replace_value(key, value, glob)
        values = dict(self.values if glob is None else self.groups[glob])
        values.pop(key, None)
        if glob is None:
            return replace(self, values=values)
        return replace(self, groups={**self.groups, glob: values})

    def add_groups(self, groups: object) -> Hyperparameters:
        """Return a copy with the overrides of `param_groups`, which take precedence in order."""
        if not isinstance(groups, Mapping) or not all(
            (isinstance(glob, str) or callable(glob)) and isinstance(overrides, Mapping)
            for glob, overrides in groups.items()
        ):
            raise Error(
                "`param_groups` must map globs or functions to arguments,"
                f' as in {{"*bias": {{"lr": 0.1}}}}, not {groups!r:.200}'
            )
        merged_groups, group_options = dict(self.groups), dict(self.group_options)
        table = PredicateTable(self.predicates)
        for group_key, overrides in groups.items():
            glob = group_key if isinstance(group_key, str) else table.add_function(group_key)
            values: dict[str, HyperparameterValue] = {}
            for name, value in overrides.items():
                if name in GROUP_OPTION_NAMES and name not in self.aliases:
                    option = {name: validate_option(name, value)}
                    group_options[glob] = {**group_options.get(glob, {}), **option}
                    continue
                if (key := self.resolve_key(name)) in values:
                    raise Error(f"the group `{glob}` of `param_groups` sets `{key}` twice")
                values[key] = validate_value(self.signature[key], value)
            merged_groups[glob] = {**merged_groups.pop(glob, {}), **values}
        return replace(
            self, groups=merged_groups, predicates=table.predicates, group_options=group_options
        )

    def find_group(self, key: object) -> str | None:
        """Return the name of the group that has the glob, the function or the name `key`."""
        if isinstance(key, str):
            return key if key in self.groups else None
        return next((n for n, p in self.predicates.items() if key == p.key), None)

    def translate_group(self, glob: str | None, source: Hyperparameters) -> str | None:
        """Return the name here of the group `glob` of `source`, which these values wrap."""
        predicate = None if glob is None else source.predicates.get(glob)
        return self.find_group(predicate.key) if predicate else glob

    def match_predicates(self, parameter_name: str, parameter: Array) -> frozenset[str]:
        items = self.predicates.items()
        return frozenset(n for n, p in items if p.match_parameter(n, parameter_name, parameter))

    def match_globs(self, parameter_name: str, predicate_groups: Collection[str] = ()) -> Globs:
        """Return a parameter's groups in order. `predicate_groups` is from `match_predicates`."""
        globs = self.glob_index.match_name(parameter_name)
        if not predicate_groups:
            return globs
        return tuple(sorted([*globs, *predicate_groups], key=self._group_indices.__getitem__))

    @cached_property
    def _group_indices(self) -> Mapping[str, int]:
        return {glob: index for index, glob in enumerate(self.groups)}

    def get_group_options(
        self, parameter_name: str, predicate_groups: Collection[str] = ()
    ) -> dict[str, Any]:
        globs = self.match_globs(parameter_name, predicate_groups) if self.group_options else ()
        return {n: x for glob in globs for n, x in self.group_options.get(glob, {}).items()}

    def find_overriding_glob(self, key: str, globs: Globs) -> str | None:
        """Return the last of `globs` that sets the argument `key`."""
        return next((glob for glob in reversed(globs) if key in self.groups[glob]), None)

    def get_values(self, globs: Globs) -> dict[str, HyperparameterValue]:
        values = dict(self.values)
        for glob in globs:
            values |= self.groups[glob]
        return values

    def get_numeric_values(self, globs: Globs) -> dict[str, float]:
        items = self.get_values(globs).items()
        return {key: float(value) for key, value in items if isinstance(value, float | int)}

    def resolve_group(self, globs: Globs = (), prefix: str = "") -> ResolvedArguments:
        values = self.get_values(globs)
        return ResolvedArguments(
            self._build_invocation(prefix, values),
            self.get_numeric_values(globs),
            {key: value for key, value in values.items() if callable(value)},
        )

    def get_value(self, name: object, globs: Globs = ()) -> HyperparameterValue:
        """Return an argument's value, evaluating its default if it has been given none."""
        key = self.resolve_key(name)
        if (value := self.get_values(globs).get(key)) is not None:
            return value
        argument_name = key.rpartition(".")[2]
        resolved = self.resolve_group(globs, key.removesuffix(argument_name))
        defaults = evaluate_defaults(resolved.invocation, resolved.numeric_values)
        if argument_name not in defaults:
            raise Error(
                f"`{name}` has no single value: its default depends on a schedule or a parameter"
            )
        return defaults[argument_name]

    def validate_values(self) -> None:
        """Raise for any value that the rule rejects, or never reads, whatever the parameter."""
        self.check_requirements([(), *((glob,) for glob in self.groups)])
        resolved = self.resolve_group()
        for key, value in self.values.items():
            argument = self.signature[key]
            if (
                argument.default_source
                and not self.is_declared_unused(key)
                and value != argument.literal_default
                and not analyze_argument(resolved.invocation, resolved.numeric_values, key).is_read
            ):
                name = self.get_short_name(key)
                raise Error(f"`{name}` = {value!r} has no effect: `{self.name}` never reads it")

    def check_requirements(self, glob_sets: Iterable[Globs]) -> None:
        """Raise if the rule rejects the values of any of `glob_sets` for every parameter."""
        for globs in glob_sets:
            resolved = self.resolve_group(globs)
            if globs:
                # Groups mostly share one cached lowering, whose guards show that they are valid.
                with suppress(RuleError):
                    specialize_rule(resolved.invocation, resolved.numeric_values, SAMPLE_PARAMETER)
                    continue
            check_arguments(resolved.invocation, resolved.numeric_values)

    def _list_argument_names(self, prefix: str) -> list[str]:
        return [argument.name for argument in list_rule_arguments(self.definitions[prefix])]

    def _format_name(self, prefix: str) -> str:
        prefixes = (f"{prefix}{name}." for name in self._list_argument_names(prefix))
        inner_names = [self._format_name(inner) for inner in prefixes if inner in self.definitions]
        name = self.definitions[prefix].declaration.name.text
        return f"{name}({', '.join(inner_names)})" if inner_names else name

    def _build_invocation(
        self, prefix: str, values: Mapping[str, HyperparameterValue]
    ) -> Invocation:
        arguments: list[tuple[str, NumericArgument | str | ListArgument | Invocation]] = []
        for name in self._list_argument_names(prefix):
            key = prefix + name
            if f"{key}." in self.definitions:
                arguments.append((name, self._build_invocation(f"{key}.", values)))
            elif isinstance(value := values.get(key), str | tuple):
                arguments.append((name, value))
            elif value is not None:
                is_traced = isinstance(value, TracedValue)
                arguments.append((name, NumericArgument(key, callable(value), is_traced)))
        return Invocation(self.definitions[prefix], tuple(arguments))
