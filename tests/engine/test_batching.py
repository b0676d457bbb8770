"""A batch is a token budget: few programs, bounded memory, no padding, and every local device."""

import itertools
import re

import jax
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose

import jax_ops
from jax_ops._core import gpus
from jax_ops._core.extension import PLATFORMS
from jax_ops.engine.packing import Shape, as_ids, pack, shapes_within, split
from jax_ops.models import Bert
from jax_ops.text.runner import Runner
from jax_ops.text.tasks.embed import Embedding
from tests.fixtures.encoder_files import ENCODERS, TEXTS, expected, loaded

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")


@pytest.mark.parametrize("seed", range(30))
def test_packing_keeps_every_sequence_in_order(seed):
    rng = np.random.default_rng(seed)
    longest, devices = int(rng.choice([1, 3, 20, 100])), int(rng.integers(1, 5))
    budget, lengths = longest + int(rng.integers(300)), rng.integers(longest + 1, size=rng.integers(400))
    rows = [(as_ids(rng.integers(999, size=length)), i) for i, length in enumerate(lengths)]
    unpacked = []
    for shape, buffers, counts in pack(rows, budget, devices):
        assert shape in shapes_within(budget) and len(buffers) == devices
        for buffer, count in zip(buffers, counts, strict=True):
            ids, offsets, seconds = split(buffer, shape)
            assert (offsets[count:] == offsets[count]).all()
            unpacked += [(as_ids(ids[offsets[i] : offsets[i + 1]]), seconds[i]) for i in range(count)]
    assert unpacked == rows


@pytest.mark.parametrize("longest", [5, 20, 128, 512])
def test_few_rows_are_spare(longest):
    lengths = np.random.default_rng(0).integers(3, longest, size=1_000_000 // longest)
    rows = sum(shape.tokens for shape, *_ in pack(((as_ids([1] * n), n) for n in lengths), 16384, 1))
    assert rows < 1.05 * lengths.sum()


def test_ten_thousand_texts_of_every_length_compile_at_most_eight_programs():
    model, rng = jax_ops.load(ENCODERS / "bert", dtype="float32", max_batch_tokens=1024), np.random.default_rng(0)
    lengths = np.concatenate([rng.integers(60, size=5000), rng.integers(4, size=5000)])
    texts = [" ".join("abcdefg"[(n + i) % 7] for i in range(n)) for n in lengths]
    compiled = []

    def listen(event, seconds, **_):
        compiled.extend([seconds] * (event == "/jax/core/compile/backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        embeddings = model.embed(texts)
        for count in range(1, 400, 7):  # calls of every size, with other neighbours, need no more
            assert_allclose(model.embed(texts[count : 2 * count]), embeddings[count : 2 * count], atol=1e-5)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 1 <= len(compiled) <= 8
    _, first, inverse = np.unique(lengths, return_index=True, return_inverse=True)
    assert_allclose(embeddings, embeddings[first][inverse], atol=1e-5)


def test_a_stream_reads_only_a_bounded_way_ahead():
    read = itertools.count()
    stream = loaded("bert").stream("embed", (TEXTS[-1] for _ in read))
    assert_allclose(list(itertools.islice(stream, 50)), [expected("bert")["embed"][-1]] * 50, atol=1e-5)
    assert next(read) < 10_000


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_the_program_holds_our_kernels_and_nothing_padded(platform):
    if platform == "cuda" and "cuda" not in PLATFORMS:
        pytest.skip("built without CUDA")
    config = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
    model = Bert(config | {"vocab_size": 64, "max_position_embeddings": 64}, rngs=nnx.Rngs(0), dtype="bfloat16")
    runner, shape = Runner(model, 0, None), Shape(tokens=500, sequences=37)
    buffers = np.zeros((len(runner.devices), 500 + 2 * 37 + 1), np.int32)
    traced = runner._program(Embedding("mean", True), shape, 41).trace(runner._weights, buffers)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    calls = " ".join(re.findall(r"custom_call @jax_ops_(\w+)", text))
    chained = platform == "cuda" and gpus.common().capability == 90
    layers = ["chain"] if chained else ["varlen_attention_qkv", "add_norm"]
    assert all(name in calls for name in ("bert_embedding", *layers, "nested_pool")), calls
    assert "tensor<500x64xbf16>" in text
    assert not re.search(r"[<x](41|1517)x", text)  # the longest length, alone or times the sequences


def test_every_local_device_gets_its_share():
    model = jax_ops.load(ENCODERS / "bert", dtype="float32", max_batch_tokens=48)
    assert_allclose(model.embed(TEXTS * 3), expected("bert")["embed"] * 3, atol=1e-5)
    (program, *_), ((_, shape, _), *_) = model._runner._programs.values(), model._runner._programs
    buffers = np.zeros((jax.local_device_count(), shape.tokens + 2 * shape.sequences + 1), np.int32)
    shards = program(model._runner._weights, buffers).addressable_shards
    assert [(shard.device, len(shard.data)) for shard in shards] == [(device, 1) for device in jax.local_devices()]


def test_the_callers_mesh_does_not_matter():
    with jax.set_mesh(jax.make_mesh((1,), ("mine",))):
        embedding = jax_ops.load(ENCODERS / "bert", dtype="float32").embed(TEXTS[0])
    assert_allclose(embedding, expected("bert")["embed"][0], atol=1e-5)


def test_running_out_of_memory_names_the_setting(monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9GiB.\nMore")

    model = jax_ops.load(ENCODERS / "bert", max_batch_tokens=4096)
    monkeypatch.setattr(model._runner, "_program", lambda *_: exhausted)
    with pytest.raises(MemoryError, match=r"^the device is out of memory: lower max_batch_tokens, which is 4096$"):
        model.embed("a")
