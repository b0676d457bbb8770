"""While a model is sharded or quantised on loading, no device holds the wide one whole."""

import collections
import gc

import jax
import pytest
from flax import nnx

import jax_ops
from jax_ops import models
from tests.models.test_sharding import HOSTS, MESH, write_decoder

pytestmark = pytest.mark.filterwarnings("ignore:float8 gains no speed")

LAYERS = 12


def bytes_in_use():
    """By device. Arrays may share a buffer."""
    arrays = [array for platform in {"cpu", jax.default_backend()} for array in jax.live_arrays(platform)]
    shards = [shard.data for array in arrays for shard in array.addressable_shards]
    buffers = {(shard.device, shard.unsafe_buffer_pointer()): shard.nbytes for shard in shards}
    sizes = collections.Counter()
    for (device, _), size in buffers.items():
        sizes[device] += size
    return sizes


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    folder = write_decoder(root, "llama-biases", num_hidden_layers=LAYERS)
    module = models.from_pretrained(folder)
    models.add_lora(module, rank=1, rngs=nnx.Rngs(0)).save_adapter(root / "adapter")
    return {"checkpoint": folder, "adapter": root / "adapter", "module": module}


@pytest.fixture
def peak(sources, monkeypatch):
    """The most that a call adds to any device, as a share of the wide model. It is read whenever a weight is placed."""
    whole, device_put = sum(x.nbytes for x in jax.tree.leaves(sources["module"])), jax.device_put

    def measure(call):
        gc.collect()
        before, added = bytes_in_use(), []

        def put_and_look(*args, **options):
            placed = device_put(*args, **options)
            added.extend((bytes_in_use() - before).values())
            return placed

        monkeypatch.setattr(jax, "device_put", put_and_look)
        call()
        return max(added) / whole

    return measure


def test_a_plain_load_would_show(sources, peak):
    assert peak(lambda: jax_ops.load(sources["checkpoint"], dtype="float32")) > 0.99


@pytest.mark.parametrize("source", ["checkpoint", "adapter", "module"])
@pytest.mark.parametrize(
    "options",
    [{"quantize": "float8", "device": HOSTS[0]}, {"mesh": MESH}, {"quantize": "float8", "mesh": MESH}],
    ids=["float8", "mesh", "both"],
)
def test_load(source, options, sources, peak):
    assert peak(lambda: jax_ops.load(sources[source], dtype="float32", **options)) < 0.6


def test_from_pretrained(sources, peak):
    assert peak(lambda: models.from_pretrained(sources["checkpoint"], mesh=MESH)) < 0.3
