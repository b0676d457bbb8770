"""The operations whose result or time can far exceed their operands. Each is checked before it runs."""

import re
from collections.abc import Callable, Mapping, Sequence, Sized

from jinja2 import Environment
from jinja2.sandbox import SandboxedFormatter

from jax_ops.text.tokenize.sandbox.budget import CHARACTERS_A_STEP, Budget

_PRINTF_WIDTHS = re.compile(r"[%)][-+ #0]*(\d*)(?:\.(\d*))?")  # after the "%", or after the key of "%(key)9s"


def check_operator(budget: Budget, operator: str, left: object, right: object) -> None:
    if operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
        budget.allow_number((left.bit_length() - 1) * right)
    elif operator == "*":
        for repeated, times in (left, right), (right, left):
            if isinstance(repeated, Sequence) and isinstance(times, int):
                budget.allow(budget.read(repeated) * times)
    elif operator == "%":
        _printf(budget, left, right)


def check_call(budget: Budget, name: str, subject: object, arguments: Sequence[object]) -> None:
    """For a filter, test or method of that name. Keyword arguments follow the others."""
    if check := _CHECKS.get(name):
        check(budget, subject, arguments)


class CheckingFormatter(SandboxedFormatter):
    """For a trial of `str.format`, where a width may itself come from a field."""

    def __init__(self, environment: Environment, budget: Budget) -> None:
        super().__init__(environment)
        self._budget, self._size = budget, 0

    def convert_field(self, value: object, conversion: str | None) -> object:
        self._grow(self._budget.read(value))
        return super().convert_field(value, conversion)

    def format_field(self, value: object, format_spec: str) -> str:
        self._grow(sum(map(int, re.findall(r"\d+", format_spec))))
        return format(value, format_spec)

    def _grow(self, characters: int) -> None:
        self._size += characters
        self._budget.spend(1)
        self._budget.allow(self._size)


def _widest(budget: Budget, arguments: Sequence[object]) -> int:
    """A number stands for that many characters."""
    return max((abs(value) if isinstance(value, int) else budget.read(value) for value in arguments), default=0)


def _text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _printf(budget: Budget, pattern: object, values: object) -> None:
    if not isinstance(pattern, str | bytes):
        return
    text = _text(pattern)
    budget.spend(len(text))
    size = sum(int(width or 0) for widths in _PRINTF_WIDTHS.findall(text) for width in widths)
    if isinstance(values, Mapping):  # whose values may each be used many times
        size += text.count("%(") * budget.read(values)
    elif isinstance(values, tuple) and "*" in text:
        size += sum(abs(value) for value in values if isinstance(value, int))
    budget.allow(size)


def _format_filter(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    pattern = _text(subject)
    _printf(budget, pattern, dict(enumerate(arguments)) if "%(" in pattern else tuple(arguments))


def _remainder(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    _printf(budget, subject, arguments[0] if arguments else 2)


def _pad(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    budget.allow(_widest(budget, arguments))


def _round(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    budget.allow_number(3 * _widest(budget, arguments))  # it works out 10 ** precision


def _indent(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    budget.allow((len(_text(subject).splitlines()) + 1) * _widest(budget, arguments))


def _expand_tabs(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    budget.allow(_text(subject).count("\t") * _widest(budget, arguments))


def _replace(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    old, new = map(_text, arguments[:2])
    budget.allow(_text(subject).count(old) * len(new))


def _translate(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    budget.allow(len(_text(subject)) * _widest(budget, arguments))


def _join(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    if isinstance(subject, Sized) and arguments:
        budget.allow(len(subject) * budget.read(arguments[0]))


def _search(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    if arguments:
        budget.spend(budget.read(subject) * budget.read(arguments[0]) // CHARACTERS_A_STEP)


def _quadratic(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    budget.spend(budget.read([subject, arguments]) ** 2 // CHARACTERS_A_STEP)


def _sum(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    if isinstance(subject, Sized) and any(isinstance(start, list | tuple) for start in arguments):
        budget.spend(len(subject) * budget.read([subject, arguments]) // CHARACTERS_A_STEP)  # each "+" copies


def _codec(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    if any(name in _text(argument).lower() for argument in arguments for name in ("punycode", "idna")):
        _quadratic(budget, subject, arguments)


def _date(budget: Budget, subject: object, arguments: Sequence[object]) -> None:
    budget.allow(256 * budget.read(arguments))  # as far as Python lets widths such as "%999Y" go


_CHECKS: dict[str, Callable[[Budget, object, Sequence[object]], None]] = {
    "format": _format_filter,
    "round": _round,
    "indent": _indent,
    "expandtabs": _expand_tabs,
    "replace": _replace,
    "translate": _translate,
    "join": _join,
    "sum": _sum,
    "strftime_now": _date,
    **dict.fromkeys(("odd", "even", "divisibleby"), _remainder),  # their "%" formats a string
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "batch", "to_bytes"), _pad),
    **dict.fromkeys(("trim", "strip", "lstrip", "rstrip", "rfind", "rindex", "rsplit", "rpartition"), _search),
    **dict.fromkeys(("encode", "decode"), _codec),
    **dict.fromkeys(("wordwrap", "urlize", "striptags", "pprint"), _quadratic),
}
