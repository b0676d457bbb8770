"""Holds each op's timings against its limits, as a Markdown table: `python -m benchmarks.op_table RESULTS.jsonl`.

The results come from `python -m benchmarks 'op/*' 'copy/*'`.
"""

import collections
import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

LARGE = 64e6  # bytes; a kernel that moves more, and is bound by memory, must reach SHARE of a copy's bandwidth
SHARE = 0.7
SLACK = 1.05  # how much slower than the twin the default may be
LIST_SPEEDUP = 3
SIDES = {"kernel": "jax_ops-kernel", "default": "jax_ops", "twin": "jax_ops-reference"}

Result = Mapping[str, Any]


def copy_bandwidth(results: Iterable[Result]) -> float:
    """Bytes a microsecond, of the fastest `copy/NGiB-moved` row."""
    copies = [row for row in results if row["name"].startswith("copy/") and "us" in row]
    if not copies:
        sys.exit("the results have no time for a copy: run the rows 'copy/*' as well")
    return max(int(row["name"].split("/")[1].removesuffix("GiB-moved")) * 2**30 / row["us"] for row in copies)


def shortfalls(times: Mapping[str, float], facts: Result, share: float) -> Iterator[str]:
    if missing := [side for side in SIDES if side not in times]:
        yield f"no time for the {' or '.join(missing)}"
    if "kernel" in times and facts.get("memory_bound") and facts["bytes"] > LARGE and share < SHARE:
        yield f"under {SHARE:.0%} of a copy"
    if "default" in times and "twin" in times:
        if times["default"] > SLACK * times["twin"] and not facts.get("is_twin"):
            yield "slower than the twin"
        if facts.get("members") and times["twin"] < LIST_SPEEDUP * times["default"]:
            yield f"under {LIST_SPEEDUP} times the twin"


def main(path: str) -> int:
    results = [row for row in map(json.loads, Path(path).read_text().splitlines()) if "name" in row]
    copy, ops = copy_bandwidth(results), collections.defaultdict[str, dict[str, Result]](dict)
    for row in results:
        if row["name"].startswith("op/"):
            _, op, who = row["name"].split("/")
            ops[op][who] = row

    print("| op | MB | kernel, µs | default, µs | twin, µs | twin / default | kernel / copy bandwidth | limits |")
    print("|---|--:|--:|--:|--:|--:|--:|---|")
    met = 0
    for op, rows in ops.items():
        times = {side: rows[who]["us"] for side, who in SIDES.items() if "us" in rows.get(who, ())}
        facts = collections.ChainMap(*map(dict, rows.values()), {"bytes": 0})
        share = facts["bytes"] / times["kernel"] / copy if "kernel" in times else 0
        problems = list(shortfalls(times, facts, share))
        speedup = f"{times['twin'] / times['default']:.2f}" if {"twin", "default"} <= times.keys() else ""
        speedup = "the twin" if facts.get("is_twin") else speedup
        cells = [f"`{op}`", f"{facts['bytes'] / 1e6:.3g}", *(times.get(side, "") for side in SIDES), speedup]
        print("|", " | ".join(map(str, [*cells, f"{share:.0%}", "; ".join(problems) or "met"])), "|")
        met += not problems
    print(f"\n{met} of {len(ops)} ops meet their limits. A copy moves {copy / 1e6:.2f} TB/s.")
    return 0 if ops and met == len(ops) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
