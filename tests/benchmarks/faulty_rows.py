import os
import time

from benchmarks.harness import Row, Timer


def rows():
    yield Row("a/before", Timer, lambda: lambda times: time.sleep(0.001))
    yield Row("a/raises", lambda: 1 / 0)
    yield Row("a/crashes", os._exit, 3)
    yield Row("b/crashes-when-timed", Timer, lambda: os._exit(4))
    yield Row("c/after", Timer, lambda: lambda times: time.sleep(0.001))
