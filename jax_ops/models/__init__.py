"""Flax NNX modules that read and write transformers checkpoints and compute on packed tokens.

To import a family's class here is to register it.
"""

from jax_ops.engine.dealing import PackedBatches, pack_for_devices
from jax_ops.models.families.bert import Bert
from jax_ops.models.families.bloom import Bloom
from jax_ops.models.families.gemma3 import Gemma3
from jax_ops.models.families.gpt2 import Gpt2
from jax_ops.models.families.gte import Gte
from jax_ops.models.families.llama import Llama
from jax_ops.models.families.mistral import Mistral
from jax_ops.models.families.modernbert import ModernBert
from jax_ops.models.families.mpnet import MPNet
from jax_ops.models.families.nomic_bert import NomicBert
from jax_ops.models.families.qwen2 import Qwen2
from jax_ops.models.families.qwen3 import Qwen3
from jax_ops.models.lora import add_lora
from jax_ops.models.registry import from_pretrained

__all__ = [
    "Bert",
    "Bloom",
    "Gemma3",
    "Gpt2",
    "Gte",
    "Llama",
    "MPNet",
    "Mistral",
    "ModernBert",
    "NomicBert",
    "PackedBatches",
    "Qwen2",
    "Qwen3",
    "add_lora",
    "from_pretrained",
    "pack_for_devices",
]
