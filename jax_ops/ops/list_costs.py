"""When XLA's products, member by member, beat one launch for the whole list.

A list kernel saves a launch for each member, but cuBLAS is faster on a large one, and cuts a long sum across blocks.
These are rough times in microseconds, from an H100.
"""

import math
from typing import NamedTuple

from jax_ops._core import Problem


class _Speeds(NamedTuple):
    launch: float  # what XLA spends on a member however small it is
    theirs: float  # multiply-adds a microsecond
    ours: float
    step: float  # one block's time for a unit of the axis that it walks alone


_MATMUL = {2: _Speeds(3, 3e8, 1e8, 0.008), 4: _Speeds(5, 2.2e7, 1.3e7, 0.05)}
_ATTENTION = {2: _Speeds(10, 4e7, 8e7, 0.025), 4: _Speeds(14, 1.5e7, 4e6, 0.12)}
_OUR_LAUNCH = 4


def _reference_wins(speeds: _Speeds, work: list[int], longest_walk: int) -> bool:
    ours = _OUR_LAUNCH + max(sum(work) / speeds.ours, longest_walk * speeds.step)
    return len(work) * speeds.launch + sum(work) / speeds.theirs < ours


def separate_matmuls_win(problem: Problem, platform: str) -> bool:
    if platform != "cuda" or not problem.members:
        return False
    work = [math.prod(member["..."]) * member["n"] * member["m"] * member["k"] for member in problem.members]
    return _reference_wins(_MATMUL[problem["Float"].itemsize], work, max(member["m"] for member in problem.members))


def separate_attention_wins(problem: Problem, platform: str) -> bool:
    if platform != "cuda" or not problem.members:
        return False
    work = [member["H"] * member["Lq"] * member["Lk"] * (member["D"] + member["Dv"]) for member in problem.members]
    return _reference_wins(_ATTENTION[problem["Float"].itemsize], work, max(member["Lk"] for member in problem.members))
