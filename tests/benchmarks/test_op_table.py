"""The table of ops passes and fails where its limits say."""

import json

import pytest

from benchmarks import op_table
from benchmarks.cases.ops import op_library
from benchmarks.harness.rows import discover
from tests.ops.test_contract import WITHOUT_TWIN, exported_ops

GIB = 2**30


@pytest.mark.parametrize(
    "times, facts, verdict",
    [
        ((700, 700, 670), {"bytes": GIB}, "met"),
        ((720, 720, 900), {"bytes": GIB}, "under 70% of a copy"),
        ((720, 720, 900), {"bytes": GIB, "memory_bound": False}, "met"),
        ((700, 700, 660), {"bytes": 1000}, "slower than the twin"),
        ((700, 700, 660), {"bytes": 1000, "is_twin": True}, "met"),
        ((10, 10, 29), {"bytes": 1000, "members": 64}, "under 3 times the twin"),
        ((10, 10), {"bytes": 1000}, "no time for the twin"),
    ],
)
def test_verdict(times, facts, verdict, tmp_path, capsys):
    sides = zip(op_table.SIDES.values(), times, strict=False)
    rows = [{"name": f"op/scale/{who}", "us": us, "memory_bound": True} | facts for who, us in sides]
    path = tmp_path / "results.jsonl"
    path.write_text("\n".join(map(json.dumps, [{"gpu": "any"}, {"name": "copy/2GiB-moved/torch", "us": 1000}, *rows])))
    assert op_table.main(path) == (verdict != "met")
    assert f"| {verdict} |" in capsys.readouterr().out


def test_every_op_with_a_twin_is_timed():
    names = {address.name.split(":")[0].removesuffix(f"/{address.who}") for address in discover(torch=False)}
    assert {f"op/{name}" for name in set(exported_ops()) - WITHOUT_TWIN} <= names
    assert list(op_library.SIDES) == list(op_table.SIDES.values())
