"""Builds syntax nodes from the reductions of the LALR parser.

The parser calls `AstBuilder` as it reduces, so there is no intermediate parse tree and no
recursion. Children are tokens and completed nodes, in the order of the grammar rule.
"""

import inspect
import re
from dataclasses import replace
from typing import Any

from optdsl.diagnostics.codes import Code
from optdsl.diagnostics.diagnostic import Diagnostic
from optdsl.frontend.syntax import ast as syntax
from optdsl.frontend.syntax.tokenizer import Token

type Children = list[Any]
type Block = tuple[syntax.Statement, ...]

_ESCAPES = {"n": "\n", "t": "\t", "\n": "", "\\": "\\", '"': '"', "'": "'"}


class AstBuildError(Exception):
    """A syntax error that the grammar accepts so that it can get a specific message."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        self.diagnostic = diagnostic


def _filter_children[T](node_type: type[T], children: Children) -> tuple[T, ...]:
    return tuple(child for child in children if isinstance(child, node_type))


def _drop_tokens(children: Children) -> tuple[Any, ...]:
    return tuple(child for child in children if not isinstance(child, Token))


def _decode_string(token: Token) -> str:
    quote_length = 3 if token.text[:3] in ('"""', "'''") else 1
    content = token.text[quote_length:-quote_length]
    # Unknown escapes are kept unchanged, so that descriptions can contain LaTeX.
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[0]), content, flags=re.S)


def _build_chained_operands(children: Children) -> tuple[syntax.ChainedOperand, ...]:
    return tuple(
        syntax.ChainedOperand(
            "^" if operator.text == "**" else operator.text, operand, operator.span
        )
        for operator, operand in zip(children[1::2], children[2::2], strict=True)
    )


class AstBuilder:
    """Lark callbacks, each named after its grammar rule.

    The builder is stateless, so one parser can be shared between threads.
    """

    def file(self, children: Children) -> syntax.File:
        return syntax.File(
            _filter_children(syntax.Use, children), _filter_children(syntax.Declaration, children)
        )

    def use(self, children: Children) -> syntax.Use:
        return syntax.Use(_decode_string(children[1]), children[0].span.extend_to(children[1].span))

    def declaration(self, children: Children) -> syntax.Declaration:
        signature: syntax.Declaration = children[0]
        body = children[2]
        if body and isinstance(body[0], str):
            return replace(signature, doc=body[0], body=body[1:])
        return replace(signature, body=body)

    def signature(self, children: Children) -> syntax.Declaration:
        kind, name, *_, closing_parenthesis = children
        parameters = _filter_children(syntax.Parameter, children)
        return syntax.Declaration(
            kind.text, name, parameters, None, (), kind.span.extend_to(closing_parenthesis.span)
        )

    def parameter(self, children: Children) -> syntax.Parameter:
        return syntax.Parameter(children[0], children[2] if len(children) > 1 else None)

    def documented_block(self, children: Children) -> tuple[str | syntax.Statement, ...]:
        return (inspect.cleandoc(_decode_string(children[2])), *_drop_tokens(children))

    def block(self, children: Children) -> Block:
        return _drop_tokens(children)

    def if_(self, children: Children) -> syntax.If:
        branches = _filter_children(syntax.Branch, children)
        otherwise = () if isinstance(children[-1], syntax.Branch) else children[-1]
        return syntax.If(
            branches, otherwise, children[0].span.extend_to(branches[0].condition.span)
        )

    def branch(self, children: Children) -> syntax.Branch:
        return syntax.Branch(children[0], children[2])

    def repeat(self, children: Children) -> syntax.Repeat:
        keyword, count, _, body = children
        return syntax.Repeat(count, body, keyword.span.extend_to(count.span))

    def for_(self, children: Children) -> syntax.For:
        *targets, iterable, body = _drop_tokens(children)
        return syntax.For(tuple(targets), iterable, body, children[0].span.extend_to(iterable.span))

    def values(self, children: Children) -> syntax.ListLiteral:
        span = children[0].span.extend_to(children[-1].span)
        return syntax.ListLiteral(_drop_tokens(children), False, span)

    def assign(self, children: Children) -> syntax.Assign:
        targets, value = _drop_tokens(children[:-1]), children[-1]
        return syntax.Assign(targets, value, targets[0].span.extend_to(value.span))

    def augment(self, children: Children) -> syntax.Assign:
        target, operator, operand = children
        span = target.span.extend_to(operand.span)
        chained_operand = syntax.ChainedOperand(operator.text[0], operand, operator.span)
        return syntax.Assign((target,), syntax.Arithmetic(target, (chained_operand,), span), span)

    def state(self, children: Children) -> syntax.StateStatement:
        keyword, (name, value) = children[0], _drop_tokens(children)
        span = keyword.span.extend_to(value.span)
        return syntax.StateStatement(name, value, keyword.text == "global", span)

    def metric(self, children: Children) -> syntax.Metric:
        keyword, name, _, value = children
        return syntax.Metric(name, value, keyword.span.extend_to(value.span))

    def require(self, children: Children) -> syntax.Require:
        message = _decode_string(children[3]) if len(children) > 2 else None
        return syntax.Require(children[1], message, children[0].span.extend_to(children[-1].span))

    def input(self, children: Children) -> syntax.Input:
        has_default = len(children) > 2 and isinstance(children[-2], Token)
        keyword, name, *like = children[:-2] if has_default else children
        if like and [word.text for word in like] != ["like", "param"]:
            span = like[0].span.extend_to(like[1].span)
            fix = f"write `input {name.text}` for a scalar, or `input {name.text} like param`"
            raise AstBuildError(Diagnostic(Code.SYNTAX, "expected `like param`", span, fix))
        default = children[-1] if has_default else None
        return syntax.Input(name, bool(like), default, keyword.span.extend_to(children[-1].span))

    def evaluate(self, children: Children) -> syntax.Evaluate:
        return syntax.Evaluate(children[1], children[0].span.extend_to(children[1].span))

    def return_(self, children: Children) -> syntax.Return:
        value = children[1] if len(children) > 1 else None
        return syntax.Return(value, children[0].span.extend_to(children[-1].span))

    def run(self, children: Children) -> syntax.CallStatement:
        return syntax.CallStatement(children[0], children[0].span)

    def pipe(self, children: Children) -> syntax.Call:
        left, _, call = children
        arguments = (syntax.Argument(None, left), *call.arguments)
        return syntax.Call(call.function, arguments, left.span.extend_to(call.span))

    def conditional(self, children: Children) -> syntax.Conditional:
        then, condition, otherwise = _drop_tokens(children)
        return syntax.Conditional(condition, then, otherwise, then.span.extend_to(otherwise.span))

    def disjunction(self, children: Children) -> syntax.Logical:
        span = children[0].span.extend_to(children[-1].span)
        return syntax.Logical(children[1].text, _drop_tokens(children), span)

    conjunction = disjunction

    def prefix(self, children: Children) -> syntax.Unary:
        operator, operand = children
        return syntax.Unary(operator.text, operand, operator.span.extend_to(operand.span))

    def membership(self, children: Children) -> syntax.Membership:
        item, negated = children[0], children[1].text == "not"
        span = item.span.extend_to(children[-1].span)
        return syntax.Membership(item, children[-1], negated, span)

    def comparison(self, children: Children) -> syntax.Comparison:
        span = children[0].span.extend_to(children[-1].span)
        return syntax.Comparison(children[0], _build_chained_operands(children), span)

    def arithmetic(self, children: Children) -> syntax.Arithmetic:
        span = children[0].span.extend_to(children[-1].span)
        return syntax.Arithmetic(children[0], _build_chained_operands(children), span)

    sum = product = arithmetic

    def transpose(self, children: Children) -> syntax.Unary:
        return syntax.Unary(".T", children[0], children[0].span.extend_to(children[1].span))

    def argument_access(self, children: Children) -> syntax.ArgumentAccess:
        optimizer, _, name = children
        return syntax.ArgumentAccess(optimizer, name, optimizer.span.extend_to(name.span))

    def list_literal(self, children: Children) -> syntax.ListLiteral:
        span = children[0].span.extend_to(children[-1].span)
        return syntax.ListLiteral(_drop_tokens(children), True, span)

    def subscript(self, children: Children) -> syntax.Subscript:
        span = children[0].span.extend_to(children[-1].span)
        return syntax.Subscript(children[0], _drop_tokens(children[1:]), span)

    element = subscript

    def slice(self, children: Children) -> syntax.Slice:
        bounds: Children = [None, None, None]
        colon_count = 0
        for child in children:
            if isinstance(child, Token):
                colon_count += 1
            else:
                bounds[colon_count] = child
        start, stop, step = bounds
        return syntax.Slice(start, stop, step, children[0].span.extend_to(children[-1].span))

    def ellipsis(self, children: Children) -> syntax.EllipsisIndex:
        return syntax.EllipsisIndex(children[0].span)

    def group(self, children: Children) -> syntax.Expression:
        expression: syntax.Expression = children[1]
        return replace(expression, span=children[0].span.extend_to(children[2].span))

    def call(self, children: Children) -> syntax.Call:
        span = children[0].span.extend_to(children[-1].span)
        return syntax.Call(children[0], _filter_children(syntax.Argument, children), span)

    def argument(self, children: Children) -> syntax.Argument:
        return syntax.Argument(children[0] if len(children) > 1 else None, children[-1])

    def constant(self, children: Children) -> syntax.Constant:
        token = children[0]
        if token.type == "NUMBER":
            return syntax.Constant(float(token.text), token.span)
        if token.type == "STRING":
            return syntax.Constant(_decode_string(token), token.span)
        return syntax.Constant(token.text == "true", token.span)

    def name(self, children: Children) -> syntax.Name:
        return syntax.Name(children[0].text, children[0].span)

    def line(self, children: Children) -> None:
        """A line is parsed alone only to find syntax errors, so it needs no node."""
