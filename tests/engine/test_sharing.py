"""Concurrent callers share batches, and nobody suffers from another's faults."""

import contextlib
import functools
import gc
import itertools
import os
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import Future

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_ops
from jax_ops.engine import sharing
from jax_ops.engine.packing import Shape, as_ids
from jax_ops.text.tokenize import starts
from tests.fixtures.encoder_files import ENCODERS, TEXTS
from tests.fixtures.task_files import loaded

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")

NEVER = 120  # seconds, after which a test fails rather than hangs
SHORT = [" ".join("abcdefg"[(index + word) % 7] for word in range(1 + index % 5)) for index in range(32)]


def in_a_thread(call, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(call(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait_until(condition):
    end = time.monotonic() + NEVER
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.001)


def enqueued(queue, call, *arguments):
    """Returns once the call has its place."""
    before, future = queue.calls, in_a_thread(call, *arguments)
    wait_until(lambda: queue.calls > before)
    with queue._lock:
        return future


class Device:
    """Counts the sequences of each batch of a model, and can be kept busy."""

    def __init__(self, model, monkeypatch):
        self.batches, self._queue, self._free = [], model._runner._queue, threading.Event()
        self._free.set()
        launch = model._runner._launch

        def counting(head, batch):
            self.batches.append(sum(batch.counts))
            if len(self.batches) == 1:
                assert self._free.wait(NEVER)
            return launch(head, batch)

        monkeypatch.setattr(model._runner, "_launch", counting)

    @contextlib.contextmanager
    def busy_with(self, call, argument):
        self._free.clear()
        future = in_a_thread(call, argument)
        try:
            wait_until(lambda: self.batches)
            yield future
        finally:
            self._free.set()

    def run_together(self, call, arguments):
        """The others arrive, in their order, while the first keeps the device busy."""
        with self.busy_with(call, arguments[0]) as first:
            return [first, *(enqueued(self._queue, call, argument) for argument in arguments[1:])]


def embedder():
    """Its shapes have 1, 2, 4, ... 64 tokens, and the last has room for 21 sequences."""
    return jax_ops.load(ENCODERS / "bert", dtype="float32", device="cpu:0", max_batch_tokens=64)


@functools.cache
def warm_embedder():
    model = embedder()
    model.warm_up()
    return model


def assert_embeddings(futures, texts):
    assert_allclose([future.result(NEVER) for future in futures], warm_embedder().embed(texts), atol=1e-5)


# The checkpoint, what goes before the text, and the numbers of a result.
TASKS = {
    "embed": ("encoders/bert", [], list),
    "rerank": ("encoders/bert-reranker", ["a b"], lambda logit: [logit]),
    "classify": ("encoders/bert-classifier", [], lambda result: [*result.probabilities.values()]),
    "answer": ("encoders/bert-answerer", ["a b"], lambda result: [result.start, result.end, result.score]),
    "tag": ("tasks/bert-tagger", [], lambda found: [x for each in found for x in (each.start, each.end, each.score)]),
}


@pytest.mark.parametrize("task", TASKS)
def test_32_threads_share_a_batch_and_get_what_each_gets_alone(task, monkeypatch):
    name, before, numbers = TASKS[task]
    model = loaded(name)
    call = functools.partial(getattr(model, task), *before)
    alone = list(map(call, SHORT))
    call(SHORT[1:])  # compiles their shape
    device = Device(model, monkeypatch)
    for future, result in zip(device.run_together(call, SHORT), alone, strict=True):
        assert_allclose(numbers(future.result(NEVER)), numbers(result), atol=1e-5)
    assert device.batches == [1, 31]


def test_32_threads_that_run_freely_beside_a_large_job():
    model = warm_embedder()
    large = in_a_thread(model.embed, SHORT * 20)
    small = [in_a_thread(lambda text: [model.embed(text) for _ in range(10)], text) for text in SHORT]
    alone = model.embed(SHORT)
    assert_allclose([future.result(NEVER) for future in small], np.stack([alone] * 10, axis=1), atol=1e-5)
    assert_allclose(large.result(NEVER), np.tile(alone, (20, 1)), atol=1e-5)


@pytest.mark.parametrize("text, batches", [("a " * 8, [1, 6, 6, 6, 6]), ("", [1, 21, 3])], ids=["tokens", "sequences"])
def test_a_group_holds_one_batch_and_groups_take_turns(text, batches, monkeypatch):
    device = Device(warm_embedder(), monkeypatch)
    futures = device.run_together(warm_embedder().embed, [text] * 25)
    embeddings = [future.result(NEVER) for future in futures]
    assert device.batches == batches
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(embeddings, 2))
    assert not warm_embedder()._runner._queue._latest


def test_other_options_and_large_jobs_do_not_wait_in_the_queue(monkeypatch):
    model = warm_embedder()
    with Device(model, monkeypatch).busy_with(model.embed, "a") as held:
        assert in_a_thread(lambda: model.embed("a", pooling="cls")).result(NEVER).shape == (64,)
        assert len(in_a_thread(model.embed, SHORT).result(NEVER)) == 32
        assert not held.done()


def test_a_large_job_has_fewer_batches_in_flight_after_a_small_call(monkeypatch):
    model, rows = warm_embedder(), [(as_ids([1] * 40), 48)] * 40  # a batch each
    device, ahead = Device(model, monkeypatch), []
    for fetched, _ in enumerate(model._runner.run(model._tasks.embed._head(None, None), [rows], 48), 1):
        ahead.append(len(device.batches) - fetched)
        if fetched == 5:
            model.embed("a")
            device.batches.pop()
    assert ahead[:5] == [3] * 5 and ahead[7:20] == [1] * 13 and ahead[25:35] == [3] * 10


@pytest.mark.parametrize("place", [1, 2], ids=["leader", "member"])
def test_a_bad_text_fails_only_its_own_caller(place, monkeypatch):
    model, texts = warm_embedder(), SHORT[:4]
    single = model._pipeline.template.single
    monkeypatch.setattr(model._pipeline.template, "single", lambda ids: single(ids or as_ids([10**6])))
    futures = Device(model, monkeypatch).run_together(model.embed, [*texts[:place], "", *texts[place:]])
    with pytest.raises(ValueError, match="the tokenizer gives the id 1000000"):
        futures.pop(place).result(NEVER)
    assert_embeddings(futures, texts)


def test_nobody_waits_for_the_shape_of_a_group_to_compile(monkeypatch):
    model, compiling, may_end = embedder(), threading.Event(), threading.Event()
    texts, make_program = ["a b c d", "b c d e", "c d e f"], model._runner._program
    model.embed(texts[0])

    def slowly(head, shape):
        compiling.set()
        assert may_end.wait(NEVER)
        return make_program(head, shape)

    def together():
        device.batches.clear()
        return device.run_together(model.embed, texts)

    monkeypatch.setattr(model._runner, "_program", slowly)
    device = Device(model, monkeypatch)
    first, leader, member = together()
    assert compiling.wait(NEVER)
    assert_embeddings([first, member], texts[::2])
    assert_embeddings(together(), texts)
    may_end.set()
    assert_embeddings([leader], texts[1:2])
    assert_embeddings(together(), texts)
    assert device.batches == [1, 2]


def test_a_slow_iterator_and_an_abandoned_stream_hold_nobody_up():
    model, reading, may_end = warm_embedder(), threading.Event(), threading.Event()

    def slowly():
        yield SHORT[0]
        reading.set()
        assert may_end.wait(NEVER)

    slow = in_a_thread(lambda: model.embed(slowly())[0])
    streams = [model.stream("embed", texts) for texts in (SHORT[:2], SHORT * 9)]
    assert reading.wait(NEVER) and all(next(stream).shape == (64,) for stream in streams)
    assert_embeddings([in_a_thread(model.embed, SHORT[1])], SHORT[1:2])
    may_end.set()
    assert_embeddings([slow], SHORT[:1])


def share(queue, number, before=lambda: None):
    """A row whose result is its number."""

    def run(rows):
        before()
        return np.float32([second for _, second in rows])

    return queue.share("kind", [(as_ids([1]), number)], 1, Shape(8, 8, 8), run)


def interrupted_at(step, call, *arguments):
    """Python runs a signal's handler when a function starts, and when one in C returns."""
    steps = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename == sharing.__file__ and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(interrupt)
    try:
        return call(*arguments)
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["running", "leader", "member"])
def test_an_interrupt_at_any_point_leaves_nobody_waiting(victim):
    for step in itertools.count():
        queue, free, running, futures = sharing.SharedQueue(), threading.Event(), threading.Event(), []

        def hold(running=running, free=free):
            running.set()
            assert free.wait(NEVER)

        for number in range(4):
            calls = queue.calls
            futures.append(in_a_thread(interrupted_at, step if number == victim else -1, share, queue, number, hold))
            wait_until(lambda: futures[-1].done() or (queue.calls > calls and running.is_set()))  # noqa: B023
        free.set()
        error = futures.pop(victim).exception(NEVER)
        for number, future in zip(sorted({0, 1, 2, 3} - {victim}), futures, strict=True):
            assert future.result(NEVER) in (None, [number])
        assert in_a_thread(share, queue, 7).result(NEVER) == [7]
        if error is None:
            break
        assert isinstance(error, KeyboardInterrupt)
    assert step >= 8


def test_ctrl_c_ends_a_leaders_wait_and_its_members_go_on(monkeypatch):
    model, members = warm_embedder(), []
    queue, device = model._runner._queue, Device(model, monkeypatch)

    def join_and_interrupt(calls):
        wait_until(lambda: queue.calls > calls)
        members.extend(enqueued(queue, model.embed, text) for text in SHORT[1:3])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # a background job ignores SIGINT
    try:
        with device.busy_with(model.embed, SHORT[0]) as first:
            helper = in_a_thread(join_and_interrupt, queue.calls)
            with pytest.raises(KeyboardInterrupt):
                model.embed("a")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    helper.result(NEVER)
    assert_embeddings([first, *members], SHORT[:3])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_child_of_a_fork_does_not_wait_for_its_parents_threads():
    queue, free = sharing.SharedQueue(), threading.Event()
    parents = enqueued(queue, share, queue, 1, free.wait)
    if not (child := os.fork()):
        try:
            signal.alarm(NEVER)
            os._exit(int(share(queue, 7)[0]))
        finally:
            os._exit(1)
    free.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7 and parents.result(NEVER) == [1]


def test_a_model_is_freed_without_the_collector():
    model = embedder()
    gc.disable()
    try:
        for _ in range(2):  # alone, to compile, and then through the queue
            model.embed("a")
        runner = weakref.ref(model._runner)
        del model
        assert runner() is None
    finally:
        gc.enable()


def test_a_small_call_is_one_launch_without_a_pool_or_a_mesh(monkeypatch):
    model = warm_embedder()
    device = Device(model, monkeypatch)
    monkeypatch.delattr(starts, "ThreadPoolExecutor")
    monkeypatch.delattr(jax, "set_mesh")
    assert len(model.embed(TEXTS[:2])) == 2 and device.batches == [2]
