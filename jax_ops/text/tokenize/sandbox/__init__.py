"""Jinja's sandbox keeps a template from Python's objects. This one also keeps it within a `Budget`."""

import contextvars
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_ops.text.tokenize.sandbox.budget import DEPTH, Budget, LimitError
from jax_ops.text.tokenize.sandbox.costs import CheckingFormatter, check_call, check_operator

_BUDGET: contextvars.ContextVar[Budget] = contextvars.ContextVar("budget")

# Filters and tests that take the same time on any value.
_CONSTANT_TIME = {"length", "count", "default", "d", "first", "last", "defined", "undefined", "none", "mapping"}
_CONSTANT_TIME_TESTS = _CONSTANT_TIME | {"string", "iterable", "sequence", "number", "boolean", "true", "false"}
# Filters that do not go through a text a character at a time.
_BULK_FILTERS = {"trim", "string", "safe", "lower", "upper", "replace", "tojson"}
_BODIES = ("body", "else_")
_LOCALS = ("_loop_vars", "_block_vars")  # which Jinja adds to the keywords of a call


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(ImmutableSandboxedEnvironment.default_binop_table)

    def __init__(self, extensions: Sequence[str | type[Extension]]) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        del self.globals["lipsum"]  # random text of any length
        self.filters["tojson"] = _to_json
        tables: list[tuple[dict[str, Any], set[str]]] = [
            (self.filters, _CONSTANT_TIME),
            (self.tests, _CONSTANT_TIME_TESTS),
        ]
        for table, free in tables:
            table.update({name: _metered(name, function) for name, function in table.items() if name not in free})
        self.filters.update({hook.__name__: hook for hook in (_enter, _read, _write, _keep)})

    def compile_metered(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for node in [tree, *tree.find_all(nodes.Node)]:
            _meter_body(node)
        for node in list(tree.find_all(nodes.Node)):
            _meter_operands(node)
        tree.set_environment(self)
        return self.from_string(tree)

    def call_binop(self, context: Context, operator: str, left: object, right: object) -> object:
        budget = _BUDGET.get()
        if operator in ("%", "-"):  # the one prints its operands, and the other hashes those of a dict's view
            budget.read([left, right])
        check_operator(budget, operator, left, right)
        return budget.keep(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        budget = _BUDGET.get()
        budget.spend(len(args) + len(kwargs))
        if not isinstance(function, Macro):  # which pays as it runs
            args = self._check_call(budget, function, args, {k: v for k, v in kwargs.items() if k not in _LOCALS})
        if budget.depth == DEPTH:
            raise LimitError(DEPTH, "nested calls")
        budget.depth += 1
        try:
            return budget.keep(super().call(context, function, *args, **kwargs))
        finally:
            budget.depth -= 1

    def _check_call(
        self, budget: Budget, function: object, args: tuple[Any, ...], kwargs: dict[str, object]
    ) -> tuple[object, ...]:
        """Gives back `args`, with a list in the place of an iterator that had to be measured."""
        method = function.__wrapped__ if inspect.isfunction(function) and hasattr(function, "__wrapped__") else function
        name, subject = (
            (method.__name__, getattr(method, "__self__", None)) if inspect.isroutine(method) else ("", None)
        )
        if name == "join":
            args = tuple(map(_as_list, args))
        arguments = [*args, *kwargs.values()]
        budget.read([subject, *arguments] if isinstance(subject, Sequence) else arguments)
        if name in ("format", "format_map") and isinstance(subject, str):
            fields = args[0] if name == "format_map" and args else kwargs
            budget.spend(len(subject))
            CheckingFormatter(self, budget).vformat(subject, args, fields)
        elif name == "join" and args:
            check_call(budget, name, args[0], [subject])  # the filter's order
        else:
            check_call(budget, name, subject, arguments)
        return args


def render(template: jinja2.Template, budget: Budget, variables: Mapping[str, object]) -> str:
    token = _BUDGET.set(budget)
    try:
        return template.render(variables)
    finally:
        _BUDGET.reset(token)


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, Iterator) else value


def _metered(name: str, function: Callable[..., object]) -> Callable[..., object]:
    @jinja2.pass_context  # also keeps Jinja from running it while it compiles
    def run(context: Context, subject: object, /, *args: object, **kwargs: object) -> object:
        budget = _BUDGET.get()
        if name in ("join", "sum"):
            subject = _as_list(subject)
        # In an order that the checks can count on.
        keywords = sorted(kwargs, key=lambda keyword: (keyword not in ("old", "d"), keyword != "new"))
        arguments = [*args, *(kwargs[keyword] for keyword in keywords)]
        budget.read([subject, *arguments])
        if isinstance(subject, str | bytes) and name not in _BULK_FILTERS:
            budget.spend(len(subject))
        check_call(budget, name, subject, arguments)
        return budget.keep(context.call(function, subject, *args, **kwargs))

    return run


def _to_json(value: object, ensure_ascii: bool = False, indent: int | str | None = None, **options: Any) -> str:
    """Unlike Jinja's own, it keeps the order of keys and escapes nothing for HTML."""
    budget, size, pieces = _BUDGET.get(), 0, []
    budget.allow(indent if isinstance(indent, int) else 0)
    for piece in json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, **options).iterencode(value):
        size += len(piece)
        budget.allow(size)
        pieces.append(piece)
    return "".join(pieces)


# Jinja has no hook for loops, output, comparisons, slices or "~". These filters are put into the syntax tree instead.


@jinja2.pass_context
def _enter(context: Context, value: object, steps: int, characters: int) -> object:
    budget = _BUDGET.get()
    budget.spend(max(steps, 1))
    budget.write(max(characters, 0))  # a template can name this filter too
    return value


@jinja2.pass_context
def _read(context: Context, value: object) -> object:
    _BUDGET.get().read(value)
    return value


@jinja2.pass_context
def _write(context: Context, value: object) -> object:
    budget = _BUDGET.get()
    budget.write(budget.read(value))
    return value


@jinja2.pass_context
def _keep(context: Context, value: object) -> object:
    return _BUDGET.get().keep(value)


def _through(hook: Callable[..., object], node: nodes.Node, *counts: int) -> nodes.Filter:
    arguments = [nodes.Const(count) for count in counts]
    return nodes.Filter(node, hook.__name__, arguments, [], None, None, lineno=node.lineno)


def _count(node: nodes.Node) -> int:
    """Without the bodies in it, which pay for themselves."""
    return 1 + sum(map(_count, node.iter_child_nodes(exclude=_BODIES)))


def _meter_body(node: nodes.Node) -> None:
    """Makes a body pay, each time that it runs, for its nodes and its literal text."""
    for field in _BODIES:
        body = getattr(node, field, None)
        if body is None or (field == "else_" and not body):
            continue
        outputs = (part for statement in body if isinstance(statement, nodes.Output) for part in statement.nodes)
        characters = sum(len(part.data) for part in outputs if isinstance(part, nodes.TemplateData))
        steps = _count(node) + sum(map(_count, body))
        payment = _through(_enter, nodes.Const(None, lineno=node.lineno), steps, characters)
        body.insert(0, nodes.ExprStmt(payment, lineno=node.lineno))
    if isinstance(node, nodes.For) and node.test:
        node.test = _through(_enter, node.test, _count(node.test), 0)


def _meter_operands(node: nodes.Node) -> None:
    if isinstance(node, nodes.Output):
        node.nodes = [part if isinstance(part, nodes.TemplateData) else _through(_write, part) for part in node.nodes]
    elif isinstance(node, nodes.Concat):
        node.nodes = [_through(_read, part) for part in node.nodes]
    elif isinstance(node, nodes.Compare | nodes.Operand):
        node.expr = _through(_read, node.expr)
    elif isinstance(node, nodes.Pair):
        node.key = _through(_read, node.key)
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
        node.node = _through(_keep, node.node)  # the most that the slice can copy
    elif isinstance(node, nodes.Getitem) and not isinstance(node.arg, nodes.Const):
        node.arg = _through(_read, node.arg)
