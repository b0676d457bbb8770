"""The engine on real models, with ids. tests/text/tasks/test_generate.py holds its results against transformers'."""

import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from jax_ops import Ragged
from jax_ops.engine.generation import Generator, Settings, programs, sizes
from jax_ops.engine.generation.replica import Replica
from jax_ops.engine.generation.scheduler import Scheduler
from jax_ops.models import Llama
from jax_ops.models.cached_decoder import CachedDecoder
from tests.fixtures.decoder_files import BEAMS, FAMILIES, FOLDER, NEW_TOKENS, column, module
from tests.text.compiles import counting_compiles


@pytest.fixture
def gpu_pace(monkeypatch):
    """Turns of eight steps, wherever the test runs."""
    monkeypatch.setattr(sizes, "_CPU_PACE", sizes._CPU_PACE._replace(steps=8))


def spy(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def generator_of(family, budget=None):
    return Generator(CachedDecoder.of(module(family)), budget)


def new_ids(generator, prompts, **options):
    results = generator.run([map(np.int32, prompts)], Settings(**{"max_new_tokens": NEW_TOKENS} | options))
    return [continuation.ids for _, continuation in results]


def logits_before_each(model, prompts, continuations):
    pairs = list(zip(prompts, continuations, strict=True))
    whole = Ragged.from_list([prompt + ids for prompt, ids in pairs])
    logits = np.split(jax.jit(lambda ids: model.logits(model(ids)).values)(whole), np.asarray(whole.offsets[1:-1]))
    return [np.array(rows)[len(prompt) - 1 : -1] for prompt, rows in zip(prompts, logits, strict=True)]


def random_prompts(count, longest):
    rng = np.random.default_rng(0)
    return [rng.integers(258, size=length).tolist() for length in rng.integers(1, longest, size=count)]


def test_twins_give_the_same_ids():
    assert module("llama").generate(column("llama", "ids"), NEW_TOKENS, implementation="reference") == column(
        "llama", "greedy"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_greedy_token_is_the_likeliest_after_all_before_it(family):
    """Long enough to be cut by the chunks of the prefill, and some with a prefix in common."""
    model, prompts = module(family), random_prompts(7, 240)
    prompts += [prompts[0][:100] + prompt[:9] for prompt in prompts[:3]]
    continuations = model.generate(prompts, NEW_TOKENS)
    assert [rows.argmax(-1).tolist() for rows in logits_before_each(model, prompts, continuations)] == continuations


def test_rows_wait_or_are_read_again_when_pages_run_out(gpu_pace, monkeypatch):
    preempted, model, prompts = spy(monkeypatch, Scheduler, "_preempt"), module("llama"), random_prompts(12, 40)
    greedy = model.generate(prompts, 90, eos_ids=(), max_batch_tokens=1)
    assert preempted
    assert [rows.argmax(-1).tolist() for rows in logits_before_each(model, prompts, greedy)] == greedy
    options = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.2}
    assert model.generate(prompts, 90, max_batch_tokens=1, **options) == model.generate(prompts, 90, **options)


@pytest.mark.parametrize("penalty", [0.7, 3])
def test_the_penalty_counts_the_prompt_and_every_new_token(gpu_pace, penalty):
    model, prompts = module("llama"), random_prompts(5, 60)
    continuations = model.generate(prompts, 30, eos_ids=(), repetition_penalty=penalty)
    for prompt, ids, rows in zip(
        prompts, continuations, logits_before_each(model, prompts, continuations), strict=True
    ):
        for count, logits in enumerate(rows):
            seen = prompt + ids[:count]
            logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        assert rows.argmax(-1).tolist() == ids
    assert continuations != model.generate(prompts, 30, eos_ids=())


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1}, {"temperature": 1e-300}], ids=str)
def test_each_option_can_leave_only_the_likeliest(options):
    prompts = column("llama", "ids")
    assert module("llama").generate(prompts, NEW_TOKENS, **{"temperature": 50} | options) == column("llama", "greedy")


def test_each_step_draws_afresh(gpu_pace):
    [ids] = module("llama").generate([[1]], 40, temperature=1e6, eos_ids=())
    assert len(set(ids)) > 30


def test_callers_share_batches_and_get_what_they_get_alone(gpu_pace, monkeypatch):
    generator, prompts = generator_of("llama"), column("llama", "ids")[:3]
    searches = [{}, {"num_beams": BEAMS}, {"temperature": 1, "top_k": 20}, {"repetition_penalty": 2}]
    alone = [new_ids(generator, prompts, **options) for options in searches]
    assert alone[:2] == [column("llama", "greedy")[:3], column("llama", "beams")[:3]]

    [worker], all_submitted, decodes = generator._workers, threading.Event(), spy(monkeypatch, Replica, "decode")

    def advance(advance=worker.advance):
        if worker.load == len(searches) * len(prompts):
            all_submitted.set()
        assert all_submitted.wait(60)
        advance()

    monkeypatch.setattr(worker, "advance", advance)
    with ThreadPoolExecutor(len(searches)) as pool:
        assert list(pool.map(lambda options: new_ids(generator, prompts, **options), searches)) == alone
    assert any(mode.samples and mode.penalises and mode.candidates for _, _, mode, *_ in decodes)


@pytest.mark.parametrize("owner, name", [(Replica, "prefill"), (Replica, "decode"), (Scheduler, "record")])
def test_an_interrupt_ends_only_its_own_call(owner, name, monkeypatch):
    generator, prompts = generator_of("gpt2"), column("gpt2", "ids")
    other = generator.run([[np.int32(prompts[0])] * 100], Settings(NEW_TOKENS))
    first = next(other)
    original = getattr(owner, name)

    def interrupted(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, interrupted)
        new_ids(generator, prompts)
    [worker] = generator._workers
    assert worker.load <= 99
    assert [continuation.ids for _, continuation in [first, *other]] == [column("gpt2", "greedy")[0]] * 100
    assert worker._pool is None and new_ids(generator, prompts) == column("gpt2", "greedy")


def test_a_stream_reads_a_bounded_way_ahead_and_closing_it_frees_the_pool():
    generator, places = generator_of("gpt2"), itertools.count()
    results = generator.run([(np.int32([next(places) % 258]) for _ in itertools.count())], Settings(3))
    assert [prompt[0] for prompt, _ in itertools.islice(results, 3000)] == [n % 258 for n in range(3000)]
    assert next(places) <= 3000 + 16 * max(generator._sizes.pace.batch_sizes)
    results.close()
    assert generator._workers[0]._pool is None


def test_the_next_turn_is_under_way_before_the_host_waits(monkeypatch):
    order = []
    for owner, name in (Replica, "decode"), (Scheduler, "record"):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, f=original: order.append(f.__name__) or f(*given))
    module("gpt2").generate([[1]], 30, eos_ids=())
    assert order[:5] == ["decode", "decode", "record", "decode", "record"]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name, handler", [("prefill", "cache_heads"), ("decode", "step_attention")])
def test_the_programs_run_our_kernels_and_copy_no_cache(gpu_pace, name, dtype, handler, monkeypatch):
    program, calls = getattr(programs, name), spy(monkeypatch, programs, name)
    Llama.from_pretrained(FOLDER / "llama", dtype=dtype).generate(column("llama", "ids"), NEW_TOKENS)
    plan, static, *arguments = calls[0]
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
    text = program.lower(plan, static, *shapes).compile().as_text()
    shape = ",".join(map(str, shapes[1][0].keys.shape))
    makers = set(re.findall(rf"= \w+\[{shape}\]\S* ([\w-]+)\(", text))
    assert "parameter" in makers and makers <= {"parameter", "get-tuple-element", "custom-call", "bitcast"}
    assert f'custom_call_target="jax_ops_{"chain" if dtype == "bfloat16" else handler}' in text


def test_lengths_and_the_values_of_options_compile_nothing():
    generator = generator_of("gpt2")
    new_ids(generator, [[1] * 200, [1] * 9], temperature=1, repetition_penalty=2)
    new_ids(generator, [[1] * 9], temperature=1, repetition_penalty=2)
    with counting_compiles() as compiled:
        new_ids(generator, [[5] * 77], max_new_tokens=30, temperature=0.3, top_k=7, repetition_penalty=1.1)
        new_ids(generator, [[5] * 250], max_new_tokens=7, temperature=2, top_p=0.5, min_p=0.1, repetition_penalty=3)
    assert compiled == []


@pytest.mark.parametrize(
    "prompts, message",
    [([[1], [258]], r"prompts\[1\] has the id 258, but vocab_size is 258"), ([1, 2], r"prompts\[0\] must be a list")],
)
def test_bad_ids_name_their_prompt(prompts, message):
    with pytest.raises(ValueError, match=message):
        module("gpt2").generate(prompts)


def test_what_no_device_can_hold_is_refused_before_any_work():
    with pytest.raises(MemoryError, match=r"prompts\[0\] .* needs a cache of [\d,.]+ MB, .* room for [\d,.]+ MB"):
        module("gpt2").generate([[1]], 200, num_beams=10**8)


def test_a_cpu_gets_little_work_at_a_time_because_no_interrupt_can_stop_it(monkeypatch):
    plans, cpu = spy(monkeypatch, Scheduler, "plan"), jax.devices("cpu")[:1]
    new_ids(Generator(CachedDecoder.of(module("gpt2")), devices=cpu), random_prompts(5, 200))
    assert {tuple(sizes) for _, *sizes in plans} == {(1, 256)}
