"""Where the record of the release lies, and what it means for a later version to hold it."""

import json
from pathlib import Path

import numpy as np

RECORD = Path(__file__).parent / "release"
CHECKPOINTS, STATES = RECORD / "checkpoints", RECORD / "states"

TOLERANCE = 1e-4  # results are of order 1, in float32, on a CPU or a GPU


def recorded(name):
    return json.loads((RECORD / f"{name}.json").read_bytes())


def differences(now, then, where="result"):
    """Where `now` departs from the recorded `then`. A mapping may have gained keys, and a float may be rounded."""
    if type(now) is not type(then):
        return [f"{where} was {then!r:.60}, and is {now!r:.60}"]
    if isinstance(then, dict):
        gone = [f"{where}.{key} is gone" for key in then if key not in now]
        kept = [key for key in then if key in now]
        return gone + [line for key in kept for line in differences(now[key], then[key], f"{where}.{key}")]
    if isinstance(then, list):
        if len(now) != len(then):
            return [f"{where} had {len(then)} items, and has {len(now)}"]
        return [line for i, item in enumerate(then) for line in differences(now[i], item, f"{where}[{i}]")]
    same = abs(now - then) <= TOLERANCE if isinstance(then, float) else now == then
    return [] if same else [f"{where} was {then!r}, and is {now!r}"]


def array_record(array):
    array = np.asarray(array)
    return {"dtype": array.dtype.name, "shape": list(array.shape), "values": array.ravel().tolist()}
