"""The search and the loop, on ids. tests/text/tasks/test_generate.py holds their results against transformers'."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ops import Ragged
from jax_ops.engine import decoding
from jax_ops.engine.generation import Generator, Settings
from jax_ops.engine.search import Prompts
from jax_ops.models import Gpt2, Llama
from jax_ops.models.decoder import CachedDecoder
from tests.fixtures.decoder_files import FAMILIES, FOLDER, NEW_TOKENS, column, module


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each `start`, and the state that it returned."""
    seen, start = [], decoding.start

    def recording(*args):
        state = start(*args)
        seen.append((args, jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)))
        return state

    monkeypatch.setattr(decoding, "start", recording)
    return seen


def test_twins_give_the_same_ids():
    new_ids = module("llama").generate(column("llama", "ids"), NEW_TOKENS, implementation="reference")
    assert new_ids == column("llama", "greedy")


@pytest.mark.parametrize("family", FAMILIES)
def test_each_greedy_token_is_the_likeliest_after_all_before_it(family):
    """Random prompts, long enough to be cut by the chunks of the prefill."""
    model, rng = module(family), np.random.default_rng(0)
    prompts = [rng.integers(258, size=length).tolist() for length in rng.integers(1, 240, size=7)]
    continued = list(zip(prompts, model.generate(prompts, NEW_TOKENS), strict=True))
    whole = Ragged.from_list([prompt + new_ids for prompt, new_ids in continued])
    logits = np.split(jax.jit(lambda ids: model.logits(model(ids)).values)(whole), np.asarray(whole.offsets[1:-1]))
    for (prompt, new_ids), rows in zip(continued, logits, strict=True):
        assert np.asarray(rows)[len(prompt) - 1 : -1].argmax(-1).tolist() == new_ids


def test_equal_prompts_are_prefilled_once(monkeypatch):
    seen, prefill = [], decoding._prefill

    def recording(network, ids, offsets, *others):
        jax.debug.callback(seen.append, offsets)
        return prefill(network, ids, offsets, *others)

    monkeypatch.setattr(decoding, "_prefill", recording)
    new_ids = module("gpt2").generate([[1, 2, 3], [1, 2], [1, 2, 3], [1, 2, 3]], 1, eos_ids=[0])
    assert np.diff(seen[0]).tolist() == [3, 2, 0, 0]
    assert new_ids[0] == new_ids[2] == new_ids[3]


@pytest.mark.parametrize(
    "dtype, handler",
    [("float32", "step_attention"), pytest.param("bfloat16", "chain", marks=pytest.mark.gpu)],
)
def test_a_greedy_step_runs_our_kernels_and_copies_no_cache(calls, dtype, handler):
    Llama.from_pretrained(FOLDER / "llama", dtype=dtype).generate(column("llama", "ids"), NEW_TOKENS)
    [(arguments, state)] = calls
    program = decoding.advance.lower(*arguments[:4], state, np.int32(1)).compile().as_text()
    shape = ",".join(map(str, state.caches[0][0].shape))
    assert set(re.findall(rf"= \w+\[{shape}\]\S* ([\w-]+)\(", program)) == {"parameter", "get-tuple-element"}
    assert f'custom_call_target="jax_ops_{handler}' in program


@pytest.mark.parametrize("limit", [100, 1024, 8192, 131072])
@pytest.mark.parametrize("budget", [3000, 10**7])
def test_prompts_of_every_length_need_at_most_eight_programs(limit, budget, monkeypatch):
    shapes = set()

    def run_batch(self, batch, shape, *others):
        shapes.add(shape)
        assert shape[0] == 1 or shape[0] * shape[1] <= budget
        assert all(min(len(prompt) + 63, limit) <= shape[1] for prompt in batch.values())
        return {index: [0] * 64 for index in batch}

    monkeypatch.setattr(Generator, "_run_batch", run_batch)
    generator = Generator(CachedDecoder.of(module("gpt2")), budget)
    generator.limits = generator.limits._replace(max_length=limit, eos_ids=())
    for length in np.unique(np.geomspace(1, limit, 300).round().astype(int)):
        prompts = [np.zeros(max(1, length // share), np.int32) for share in (1, 2, 3, 50, 1)]
        assert len(list(generator.run([prompts], Settings()))) == 5
    assert 2 * len(shapes) <= 8  # a shape has two programs; the next test holds that


def test_lengths_and_the_number_of_new_tokens_compile_nothing():
    model, count = module("gpt2"), lambda: (decoding.start._cache_size(), decoding.advance._cache_size())
    model.generate([[1]], 2)
    before = count()
    for length, new_tokens in [(2, 1), (77, 30), (250, 7)]:
        model.generate([[5] * length], new_tokens)
    assert count() == before


@pytest.mark.parametrize(
    "options, weights",
    [
        ({"temperature": 1}, [1, 8, 2, 4, 5]),
        ({"temperature": 0.5}, [1, 64, 4, 16, 25]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3}, [0, 8, 0, 4, 5]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.7}, [0, 8, 0, 4, 5]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.7}, [0, 8, 0, 0, 5]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
    ],
)
def test_samples_follow_their_distribution(options, weights):
    rows, search = 4000, Settings(**options).search(())
    seeds = np.random.default_rng(0).integers(2**32, size=(rows, 2), dtype=np.uint32)
    prompts, logits = Prompts(np.ones(rows, np.int32), np.full(rows, 9), seeds), np.log([[1, 8, 2, 4, 5]] * rows)
    draw = jax.jit(lambda search, prompts, logits: search.extend(prompts, search.begin(prompts, 1), logits)[0].tokens)
    shares = np.bincount(draw(search, prompts, jnp.asarray(logits, jnp.float32)), minlength=5) / rows
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.03)
    assert not shares[np.array(weights) == 0].any()


@pytest.mark.parametrize(
    "prompts, message",
    [([[1], [258]], r"prompts\[1\] has the id 258, but vocab_size is 258"), ([1, 2], r"prompts\[0\] must be a list")],
)
def test_bad_ids_name_their_prompt(prompts, message):
    with pytest.raises(ValueError, match=message):
        module("gpt2").generate(prompts)


def test_a_cpu_gets_little_work_at_a_time_because_no_interrupt_can_stop_it(monkeypatch):
    given = []

    def interrupted(*arguments):
        given.append(int(arguments[-1]))
        raise KeyboardInterrupt

    monkeypatch.setattr(decoding, "advance", interrupted)
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(KeyboardInterrupt):
        model = Gpt2({"vocab_size": 50_000, "n_embd": 64, "n_head": 1, "n_layer": 1}, rngs=nnx.Rngs(0))
        model.generate([[n] for n in range(256)], 200)
    assert 0 < given[0] * 256 * 50_000 * 64 < 1e10  # products
