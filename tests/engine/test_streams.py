"""A result waits for no later record, and is not lost to one."""

import sqlite3
import threading
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.fixtures import decoder_files, encoder_files

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")

TEXTS, PAIRS = encoder_files.TEXTS, [tuple(pair) for pair in encoder_files.PAIRS]
# The model, some records, the options, and what to compare of a result.
TASKS = {
    "embed": (lambda: encoder_files.loaded("bert"), TEXTS, {}, lambda result: result),
    "rerank": (lambda: encoder_files.loaded("bert-reranker"), PAIRS, {}, float),
    "answer": (lambda: encoder_files.loaded("bert-answerer"), PAIRS, {}, lambda result: (result.start, result.end)),
    "classify": (lambda: encoder_files.loaded("bert-classifier"), TEXTS, {}, lambda r: [*r.probabilities.values()]),
    "generate": (lambda: decoder_files.loaded("gpt2"), ["a", "The", "x y"], {"max_new_tokens": 2}, lambda r: r.ids),
}


def assert_same(task, results, records):
    load, _, options, numbers = TASKS[task]
    expected = load().stream(task, list(records), **options)
    assert_allclose(list(map(numbers, results)), list(map(numbers, expected)), atol=1e-4)


@pytest.mark.parametrize("at_once", [1, 3000])
@pytest.mark.parametrize("task", TASKS)
def test_a_source_may_wait_for_the_results_so_far(task, at_once):
    load, samples, options, _ = TASKS[task]
    records, results, answered = [samples[i % 3] for i in range(2 * at_once)], [], threading.Semaphore(0)

    def source():
        for count, record in enumerate(records, 1):
            yield record
            if count % at_once == 0:
                assert answered.acquire(timeout=120), "the results are held back"

    for result in load().stream(task, source(), **options):
        results.append(result)
        if len(results) % at_once == 0:
            answered.release()
    assert_same(task, results, records)


@pytest.mark.parametrize("fault", ["a bad record", "an error of the source"])
@pytest.mark.parametrize("task", TASKS)
def test_every_record_before_a_fault_has_its_result(task, fault):
    load, samples, options, _ = TASKS[task]
    good, results = [samples[i % 3] for i in range(300)], []

    def failing():
        yield from good
        raise ValueError("[300] cannot be read")

    source = iter([*good, None]) if fault == "a bad record" else failing()
    with pytest.raises(ValueError, match=r"\[300\]"):
        for result in load().stream(task, source, **options):
            results.append(result)
    assert_same(task, results, good)


def test_a_stream_that_pauses_still_warns_of_truncation_once():
    answered = threading.Semaphore(0)

    def source():
        for _ in range(3):
            yield "a " * 99
            assert answered.acquire(timeout=120)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for _ in encoder_files.loaded("bert").stream("embed", source()):
            answered.release()
    assert [str(warning.message) for warning in caught] == ["3 texts were truncated to 48 tokens"]


def test_a_source_that_only_its_own_thread_may_read():
    database = sqlite3.connect(":memory:")
    database.execute("create table texts (text)")
    database.executemany("insert into texts values (?)", zip(TEXTS))

    def lazily():
        yield from (text for (text,) in database.execute("select text from texts"))

    for source in (row[0] for row in database.execute("select text from texts")), lazily():
        assert_same("embed", encoder_files.loaded("bert").stream("embed", source), TEXTS)


def test_a_stream_that_is_dropped_stops_reading():
    before = set(threading.enumerate())
    stream = encoder_files.loaded("bert").stream("embed", iter(lambda: "a " * 40, None))
    assert np.isfinite(next(stream)).all()
    [reader] = (thread for thread in set(threading.enumerate()) - before if thread.name == "jax_ops-reader")
    stream.close()
    reader.join(120)
    assert not reader.is_alive()


@pytest.mark.parametrize("prompt", ["hello", [{"role": "user", "content": "hello"}]], ids=["string", "chat"])
def test_a_lone_prompt_is_one_record(prompt):
    model = decoder_files.loaded("llama")
    assert list(model.stream("generate", prompt, max_new_tokens=3)) == [model.generate(prompt, 3)]
