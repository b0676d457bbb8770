"""The docstrings of the public functions are the manual, so each names its arguments and its result."""

import inspect
import re

import pytest

import jax_ops

FUNCTIONS = [
    name for name in jax_ops.__all__ if not name.startswith("ref_") and inspect.isfunction(getattr(jax_ops, name))
]
DOCUMENTED_ONCE = {"implementation"}  # in the rules of docs/ops.md


def documented_arguments(docstring):
    """Several may share an entry, as in `weight, bias: ...`."""
    section = re.search(r"^Args:\n((?: {4}.*\n?|\n)*)", docstring, re.MULTILINE)
    entries = re.findall(r"^ {4}\**(\w+(?:, \w+)*):", section[1] if section else "", re.MULTILINE)
    return {name for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_documents_its_arguments_and_result(name):
    function = getattr(jax_ops, name)
    docstring = inspect.getdoc(function)
    arguments = set(inspect.signature(function).parameters)
    assert documented_arguments(docstring) - DOCUMENTED_ONCE == arguments - DOCUMENTED_ONCE
    assert "\nReturns:\n" in docstring
