"""When XLA's kernels, member by member, beat one launch for the whole list.

A list kernel saves a launch for each member, but XLA is faster on a large product, and cuts a long sum across blocks.
The times are microseconds on an H100. Those of small half-precision members are measured; the others are estimates.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax_ops._core import Problem
from jax_ops._core.signature import Scope

_OUR_LAUNCH = 2.5


class _Speeds(NamedTuple):
    launch: float  # what XLA spends on a member however small it is
    xla: float  # units of work in a microsecond
    ours: float
    step: float  # one block's time for a unit of the axis that it walks alone


def _reference_wins(
    half: _Speeds, single: _Speeds, work: Callable[[Scope], int], walk: Callable[[Scope], int]
) -> Callable[[Problem, str], bool]:
    def wins(problem: Problem, platform: str) -> bool:
        if platform != "cuda" or not problem.members:
            return False
        speeds = half if problem["Float"].itemsize == 2 else single
        total_work = sum(map(work, problem.members))
        longest_walk = max(map(walk, problem.members))
        our_time = _OUR_LAUNCH + max(total_work / speeds.ours, longest_walk * speeds.step)
        xla_time = len(problem.members) * speeds.launch + total_work / speeds.xla
        return xla_time < our_time

    return wins


def separate_scaling_wins(problem: Problem, platform: str) -> bool:
    return platform == "cuda" and problem["N"] <= 2


separate_softmax_wins = _reference_wins(
    half=_Speeds(2.8, 2.3e5, 5.5e5, 3e-4),
    single=_Speeds(2.8, 1.5e5, 3e5, 3e-4),
    work=lambda member: math.prod((*member["*outer"], member["L"], *member["*inner"])),
    walk=lambda member: member["L"] * min(16, math.prod(member["*inner"])),
)

separate_matmuls_win = _reference_wins(
    half=_Speeds(1.3, 3e8, 1e8, 0.011),
    single=_Speeds(3, 2.2e7, 1.3e7, 0.05),
    work=lambda member: math.prod(member["..."]) * member["n"] * member["m"] * member["k"],
    walk=lambda member: member["m"],
)

separate_attention_wins = _reference_wins(
    half=_Speeds(6.5, 2e7, 1e8, 0.023),
    single=_Speeds(10, 1e7, 4e6, 0.12),
    work=lambda member: member["H"] * member["Lq"] * member["Lk"] * (member["D"] + member["Dv"]),
    walk=lambda member: member["Lk"],
)
