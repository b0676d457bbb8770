"""docs/ops.md says what the code does."""

import gc

import jax_ops
from docs import make_ops
from jax_ops._core import Op
from tests.ops.test_contract import exported_ops


def test_page_is_current():
    assert make_ops.PAGE.read_text() == make_ops.page(), "run `python -m docs.make_ops`"


def test_every_op_has_an_entry():
    page = make_ops.page()
    assert [name for name in exported_ops() if f"### {name}\n" not in page] == []


def test_every_default_to_the_twin_is_listed():
    never = Op.__init__.__kwdefaults__["prefer_reference"]
    choosing = {op.name for op in gc.get_objects() if type(op) is Op and op.prefer_reference is not never}
    assert set() < choosing & set(jax_ops.__all__) <= set(" ".join(make_ops.DEFAULTS_TO_XLA).split())
