"""Writes docs/ops.md from the ops' docstrings: `python -m docs.make_ops`."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax_ops

PAGE = Path(__file__).with_name("ops.md")

# {heading: the modules of jax_ops.ops that it covers}
FAMILIES = {
    "Layers": ["linear.forward", "norm", "rope", "ragged.pooling"],
    "BERT": ["add_norm", "embedding", "ragged.logits"],
    "Ragged batches": ["ragged.batch", "ragged.products", "ragged.arithmetic", "ragged.padding"],
    "Attention": [
        "attention.padded",
        "attention.flax_layers",
        "attention.packed",
        "attention.cache",
        "attention.decode",
    ],
    "Lists of arrays": ["lists.members"],
    "GPT decoding": ["gpt.embedding", "gpt.masks", "gpt.layout", "gpt.contexts", "gpt.settings"],
    "ALiBi": ["attention.alibi"],
}

# {ops: where their `prefer_reference` holds}
DEFAULTS_TO_XLA = {
    "linear bert_linear_residual nested_linear nested_matmul nested_addmm": (
        "On a GPU, where our GEMM cannot run. It needs Hopper, a 16-bit type, and `n` a multiple of 8, or of 16 with a"
        " gate, and `k` of 8."
    ),
    "bert_unpack_start_end_logits nested_add nested_to_mask gpt_embedding gpt_soft_prompt_embedding"
    " last_token_hidden_state tile_gpt_inputs update_padding_count": "On a GPU, where XLA fuses the twin.",
    "nested_pool": 'On a GPU, for `"cls"` and `"last"`, which XLA fuses.',
    "kv_append": "On a GPU, for less than 1 MiB of new rows. The twin writes in place too.",
    "transpose_axis01": "On a GPU, without `skip`.",
    "sum_length_dimension": "On a GPU, when `B` rows of `x` are less than 256 KiB.",
    "batch_offsets": "On a GPU, for more than 4,096 sequences.",
    "mul_batch matmul_batch matmul_transb_batch softmax_batch attention_batch": (
        "On a GPU, when the members are few and large."
    ),
}

INTRODUCTION = """\
<!-- Written by `python -m docs.make_ops`. Edit that script or the docstrings. -->
# The ops

The ops run on JAX primitives, each with a CUDA kernel, a CPU kernel and a twin in plain jnp. Four are plain functions,
with neither kernel nor twin: `alibi_slopes`, `flax_attention`, `optional_arg` and `seq_limit_len`. `examples/` has a
short program for each family, and [adding-an-op.md](adding-an-op.md) shows how one is made.

```python
import jax
import jax.numpy as jnp

import jax_ops

x = jax_ops.Ragged.from_list([jnp.ones((3, 8)), jnp.ones((1, 8))])
y = jax.jit(jax_ops.nested_linear)(x, jnp.ones((4, 8)))
assert (y.values == jax_ops.ref_nested_linear(x, jnp.ones((4, 8))).values).all()
```

Sizes: `B` sequences, `T` packed tokens, `S` padded length, `E` hidden size, `H` heads, `G` key/value heads, `D` head
size, `W` beams, `P` prompt slots. Sizes that decide a result's shape are static. Lengths, offsets, ids and steps may be
traced, so changing them never recompiles.

## Rules for every op

- **Twins.** `jax_ops.ref_NAME` has the arguments and results of `jax_ops.NAME`, in plain jnp.
- **`implementation`.** Every op with a twin takes this keyword. `None` takes the fastest path for the platform and
  shapes, and `"reference"` the twin. `"kernel"` takes the kernel, and raises `NotImplementedError` if there is none for
  the case.
- **Types.** Floats are float32, float16 and bfloat16. Sums, statistics and softmax run in float32, and the result has
  the input's type. Mixing float types is a `TypeError`, but norm weights, norm biases, slopes, relative biases and
  sinks may be float32. Indices are int32 or int64, and come back as int32. Ops that only move data take any type.
- **Updates.** Ops are pure. One that updates an array returns it in the same buffer, if that is donated or carried by a
  loop.
- **Wrong shapes and types** raise when traced, naming the op, the argument, what it wants and what it got.
- **Wrong values** raise `ValueError` in an eager call: an id outside its table, offsets that do not start at 0,
  decrease or pass the buffer, a sequence longer than its stated maximum, a write past capacity. Under `jit` nothing is
  touched out of bounds: a bad id gives a row of NaN (0 in an integer result), and rows past capacity are dropped.
  Attention over a sequence longer than its stated maximum is right or NaN, and so are its derivatives.
  `jax.experimental.checkify` reports wrong values there.
- **Spare rows and padding**, NaN included, never reach a real row or a gradient of an op that is given offsets or
  lengths. Results and gradients there are zero unless stated. Empty sequences and empty batches are valid.
- **Transformations.** Every op works under `jit`, `vmap`, `jvp` and `grad`. A row-wise op stays sharded on its rows,
  forward and backward, and works in `shard_map`.
- **Export.** A function that calls ops survives `jax.export` and its serialisation: see [export.md](export.md).
"""


def members(modules: list[str]) -> list[Any]:
    """The public ops and classes of these modules, in the order of the source."""
    public = [vars(jax_ops)[name] for name in jax_ops.__all__ if name in vars(jax_ops) and not name.startswith("ref_")]
    in_module = lambda module: [member for member in public if member.__module__ == f"jax_ops.ops.{module}"]
    return [m for module in modules for m in sorted(in_module(module), key=lambda m: inspect.getsourcelines(m)[1])]


def call(name: str, function: Any) -> str:
    """The signature, without annotations and without the keyword that all ops share."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "implementation")
    ]
    return f"`{name}{inspect.Signature(parameters)}`".replace("<class 'bool'>", "bool")


def markdown(docstring: str) -> str:
    """With `Args` as a list, and `Returns` as a paragraph."""
    text, _, returns = inspect.cleandoc(docstring).partition("\n\nReturns:\n")
    text, _, args = text.partition("\n\nArgs:\n")
    bullet = lambda names: "- `{}`:".format(names[1].replace(", ", "`, `"))
    items = re.sub(r"^(\w+(?:, \w+)*):", bullet, textwrap.dedent(args), flags=re.MULTILINE)
    return "\n\n".join(filter(None, [text, items, returns and f"Returns: {textwrap.dedent(returns)}"]))


def entry(member: Any) -> Iterator[str]:
    yield f"### {member.__name__}"
    yield call(member.__name__, member)
    text, _, attributes = markdown(member.__doc__).partition("\n\nAttributes:\n")
    yield text
    if inspect.isclass(member):
        lines = ["- `{}`:{}".format(*line.strip().split(":", 1)) for line in attributes.splitlines()]
        for name, part in vars(member).items():
            if isinstance(part, property):
                lines.append(f"- `{name}`: {part.__doc__}")
            elif not name.startswith(("_", "tree_")) and callable(getattr(member, name)):
                description = textwrap.indent(markdown(part.__doc__), "  ").lstrip()
                lines.append(f"- {call(name, getattr(member, name))}: {description}")
        yield "\n".join(lines)


def page() -> str:
    families = {heading: members(modules) for heading, modules in FAMILIES.items()}
    link = lambda name: f"[`{name}`](#{name.lower()})"
    index = [f"| {heading} | {', '.join(link(m.__name__) for m in family)} |" for heading, family in families.items()]
    defaults = [f"| {', '.join(map(link, ops.split()))} | {where} |" for ops, where in DEFAULTS_TO_XLA.items()]
    parts = [
        INTRODUCTION.rstrip(),
        "## Index",
        "\n".join(["| family | ops |", "|---|---|", *index]),
        "## Where the default is not the kernel",
        "`implementation=None` leaves these cases to XLA, which is as fast or faster there.",
        "\n".join(["| ops | where |", "|---|---|", *defaults]),
    ]
    for heading, family in families.items():
        parts += [f"## {heading}", *(part for member in family for part in entry(member))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
