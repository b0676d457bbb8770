"""Tells the iterators that only their own thread may read: those that hold a connection to SQLite."""

import gc
import sys
import types
from collections.abc import Iterable

# Enough for a cursor inside an ORM's result inside a few generators, and quick whatever else they hold.
_DEPTH, _MOST_OBJECTS = 10, 5000


def is_thread_bound(source: object) -> bool:
    if (sqlite := sys.modules.get("sqlite3")) is None:
        return False
    seen, level = {id(source)}, [source]
    for _ in range(_DEPTH):
        if any(isinstance(held, sqlite.Connection) for held in level):
            return True
        below = {id(held): held for holder in level for held in _held_by(holder) if id(held) not in seen}
        seen.update(below)
        level = [held for held in below.values() if gc.is_tracked(held)][:_MOST_OBJECTS]
    return False


def _held_by(holder: object) -> Iterable[object]:
    if isinstance(holder, types.FunctionType):  # of its module, only what it names
        return [*(holder.__closure__ or ()), *map(holder.__globals__.get, holder.__code__.co_names)]
    return () if isinstance(holder, type | types.ModuleType) else gc.get_referents(holder)[:_MOST_OBJECTS]
