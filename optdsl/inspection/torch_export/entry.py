"""Translates a configured rule: its arguments, inner optimizers and schedules."""

from dataclasses import replace

from optdsl.compiler import Definition, list_rule_arguments
from optdsl.diagnostics.errors import UnavailableError
from optdsl.inspection.torch_export.code import Code, Precedence, format_call, format_literal
from optdsl.inspection.torch_export.intervals import COUNT, Interval
from optdsl.inspection.torch_export.translation import calls
from optdsl.inspection.torch_export.translation.scope import Need, Program
from optdsl.inspection.torch_export.values import (
    NUMBER,
    Kind,
    Value,
    describe_literal,
    generalize_value,
)
from optdsl.runtime.settings.hyperparameters import Hyperparameters

_UPDATE_COUNT = Value(Kind.INTEGER, is_runtime=True, bounds=COUNT)


def list_root_definitions(hyperparameters: Hyperparameters) -> list[Definition]:
    """List the rule, its inner optimizers and its schedules."""
    definitions = list(hyperparameters.definitions.values())
    for key, value in hyperparameters.values.items():
        if callable(value):
            definitions += list_root_definitions(_get_schedule(key, value))
    return list(dict.fromkeys(definitions))


def translate_schedule(program: Program, schedule: Hyperparameters, step: str) -> str:
    """Return the call that evaluates `schedule` after `step` updates."""
    definition = schedule.definitions[""]
    texts, values = [], {definition.declaration.parameters[0].name.text: _UPDATE_COUNT}
    for name, argument in schedule.signature.items():
        if callable(literal := schedule.values.get(name)):
            text = translate_schedule(program, _get_schedule(name, literal), step)
            values[name] = NUMBER
        elif literal is not None and literal != argument.literal_default:
            text, values[name] = format_literal(literal), describe_literal(literal)
            if isinstance(literal, float):
                values[name] = replace(NUMBER, bounds=Interval(literal, literal))
        else:
            continue
        texts.append(f"{program.names.get_variable(name)}={text}")
    function = program.get_function(definition)
    calls.pass_arguments(function, values)
    calls.update_function(program, function, is_unconditional=False)
    if function.needs:
        raise UnavailableError(f"cannot export the schedule `{schedule.name}`: it creates tensors")
    return format_call(program.names.get_function(definition), step, *texts)


class OptimizerEntry:
    """The constructor's arguments, and the call that passes a group's values to the rule."""

    def __init__(self, program: Program, hyperparameters: Hyperparameters) -> None:
        self._program, self._hyperparameters = program, hyperparameters
        self.defaults: dict[str, str] = {}
        self.schedules: dict[str, str] = {}
        """For each scheduled argument, the schedule that applies while it is None."""
        self._state = "context.state" if program.uses_context else "state"
        keywords = self._translate_arguments("")
        function = program.get_function(program.root)
        calls.pass_arguments(function, {name: code.value for name, code in keywords.items()})
        calls.update_function(program, function, is_unconditional=True)
        self.is_generator = Need.YIELD in function.needs
        leading = ["state", "param", "grad"]
        if program.uses_context:
            leading = ["context", "context.param", "context.grad"]
        callee = self._count_updates("", program.names.get_function(program.root))
        self.call = format_call(callee, *leading, *calls.format_keywords(program, keywords))

    def _translate_arguments(self, prefix: str) -> dict[str, Code]:
        program, definitions = self._program, self._hyperparameters.definitions
        names = [argument.name for argument in list_rule_arguments(definitions[prefix])]
        keywords = {
            name: self._translate_argument(prefix, name)
            for name in names
            if f"{prefix}{name}." not in definitions
        }
        for name in names:
            if definition := definitions.get(inner_prefix := f"{prefix}{name}."):
                callee = self._count_updates(inner_prefix, program.names.get_function(definition))
                arguments = self._translate_arguments(inner_prefix)
                keywords[name] = calls.bind_optimizer(program, definition, arguments, callee)
        return {name: keywords[name] for name in names}

    def _translate_argument(self, prefix: str, name: str) -> Code:
        program, hyperparameters, key = self._program, self._hyperparameters, prefix + name
        argument, literal = hyperparameters.signature[key], hyperparameters.values.get(key)
        option = program.names.get_variable(name)
        if hyperparameters.get_short_name(key) != name:
            option = program.names.get_temporary(key.replace(".", "_"))
        text = f"group[{format_literal(option)}]"
        if callable(literal):
            schedule = _get_schedule(key, literal)
            self.defaults[option], self.schedules[option] = "None", schedule.format_call()
            step = format_call(f"{self._state}.get", _format_counter_key(prefix), 0)
            text = f"{translate_schedule(program, schedule, step)} if {text} is None else {text}"
            return Code(text, NUMBER, Precedence.CONDITIONAL)
        literal = argument.literal_default if literal is None else literal
        self.defaults[option] = format_literal(literal, argument.default_source)
        value = describe_literal(
            literal if argument.literal_default is None else argument.literal_default
        )
        if literal is not None:
            is_computed = argument.default_source and argument.literal_default is None
            return Code(
                text, replace(generalize_value(value) if is_computed else value, argument=option)
            )
        program.get_function(hyperparameters.definitions[prefix]).overridable.add(name)
        return Code(text, calls.OMITTED)

    def _count_updates(self, prefix: str, callee: str) -> str:
        """A schedule counts the updates of the optimizer that it is passed to."""
        hyperparameters = self._hyperparameters
        arguments = list_rule_arguments(hyperparameters.definitions[prefix])
        if not any(callable(hyperparameters.values.get(prefix + x.name)) for x in arguments):
            return callee
        return format_call("count_updates", callee, self._state, _format_counter_key(prefix))


def _format_counter_key(prefix: str) -> str:
    return format_literal(f"{prefix}updates/")


def _get_schedule(key: str, schedule: object) -> Hyperparameters:
    hyperparameters = getattr(schedule, "hyperparameters", None)
    if not isinstance(hyperparameters, Hyperparameters):
        raise UnavailableError(
            f"cannot export `{key}` = {schedule!r:.100}; expected a number, or a schedule that is"
            " written in the rule language"
        )
    return hyperparameters
