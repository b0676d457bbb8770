"""A program that is written against the release's names, arguments and defaults keeps working."""

import dataclasses

import pytest

import jax_ops
from jax_ops.models import Bert
from tests.compatibility.interface import (
    PACKAGES,
    breaks,
    describe_class,
    describe_instances,
    describe_package,
    describe_value,
)
from tests.compatibility.release import recorded


@pytest.mark.parametrize("package", PACKAGES)
def test_the_public_names_keep_their_signatures(package):
    assert breaks(describe_package(package), recorded(package)) == []


def test_modules_and_loaded_models_keep_their_members():
    assert breaks(describe_instances(), recorded("instances")) == []


def released(a, /, b, c=1, *, d=None, **options): ...


def breaks_of(later):
    return breaks({"f": describe_value(later)}, {"f": describe_value(released)})


COMPATIBLE = {
    "a new keyword": lambda a, /, b, c=1, *, e=0, d=None, **options: None,
    "a new last argument": lambda a, /, b, c=1, e=0, *, d=None, **options: None,
    "a new default": lambda a, /, b=0, c=1, *, d=None, **options: None,
    "a keyword that may be positional": lambda a, b, c=1, d=None, **options: None,
    "new names that no caller could use": lambda x, /, b, c=1, *, d=None, **keywords: None,
}
BREAKING = {
    "b is gone": lambda a, /, renamed=0, c=1, *, d=None, **options: None,
    "d is gone": lambda a, /, b, c=1, **options: None,
    "c is gone": lambda a, b, c=1, /, *, d=None, **options: None,
    "c has left its position": lambda a, /, b, inserted=0, c=1, *, d=None, **options: None,
    "b has left its position": lambda a, /, *, b, c=1, d=None, **options: None,
    "the default of c is no longer 1": lambda a, /, b, c=2, *, d=None, **options: None,
    "the default of d is no longer None": lambda a, /, b, c=1, *, d, **options: None,
    "the new e has no default": lambda a, /, b, c=1, *, d=None, e, **options: None,
    "it no longer takes further options": lambda a, /, b, c=1, *, d=None: None,
    "it is no longer a function": 3,
}


@pytest.mark.parametrize("change", COMPATIBLE)
def test_a_compatible_signature_passes(change):
    assert breaks_of(COMPATIBLE[change]) == []


@pytest.mark.parametrize("message", BREAKING)
def test_a_breaking_signature_is_caught(message):
    assert f"f: {message}" in breaks_of(BREAKING[message])


def test_a_result_may_gain_only_trailing_fields_with_defaults():
    def breaks_with(*fields):
        later = dataclasses.make_dataclass("Classification", fields)
        name = "Classification"
        return breaks({name: describe_class(later)}, {name: recorded("jax_ops")[name]})

    assert breaks_with("label", "probabilities", ("logits", list, None)) == []
    assert breaks_with("label", "probabilities", "logits") == ["Classification.__init__: the new logits has no default"]
    assert "Classification: its first fields are no longer label, probabilities" in breaks_with(
        "probabilities", "label"
    )


def test_changes_to_the_package_itself_are_judged(monkeypatch):
    monkeypatch.setattr(jax_ops, "newcomer", released, raising=False)
    monkeypatch.setattr(jax_ops, "__all__", ["newcomer", *set(jax_ops.__all__) - {"kv_append"}])
    monkeypatch.setattr(Bert, "pool", lambda self, states: None)
    assert breaks(describe_package("jax_ops"), recorded("jax_ops")) == ["kv_append is gone"]
    assert "Bert.pool: hidden is gone" in breaks(describe_package("jax_ops.models"), recorded("jax_ops.models"))
