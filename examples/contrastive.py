"""Fine-tunes an embedder on pairs with in-batch negatives, on all devices, and saves it.

    python examples/contrastive.py sentence-transformers/all-MiniLM-L6-v2 pairs.csv embedder

The file has a header with the columns `query` and `passage`. Some pairs are held out, to report retrieval before and
after. The saved model loads in sentence-transformers too.
"""

import argparse
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from finetune import fast_dtype, make_parser, preparing, read_columns, train
from flax import nnx

import jax_ops
from jax_ops import Ragged, models

SCALE = 20.0  # of the cosines, which is a temperature of 0.05
EXCLUDED = -1e9  # finite, so that a row with no candidate has a gradient of zero and not NaN


def unit_vectors(model: nnx.Module, ids: Ragged, pooling: str, key: jax.Array | None = None) -> jax.Array:
    vectors = jax_ops.nested_pool(model(ids, dropout_key=key), pooling)
    vectors = jnp.where(ids.lengths[:, None] > 0, vectors, 1)  # the norm of an empty slot has no derivative
    return vectors / jnp.linalg.norm(vectors, axis=1, keepdims=True)


def contrastive_losses(
    pooling: str, model: nnx.Module, ids: Ragged, targets: tuple[jax.Array, jax.Array], key: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Each query here chooses among the passages of all devices. A copy of its own passage is no negative."""
    sought, own = targets
    vectors = unit_vectors(model, ids, pooling, key)
    candidates, passages = jax.lax.all_gather((vectors, own), "data", tiled=True)
    scores = jnp.where(passages >= 0, SCALE * jnp.inner(vectors, candidates, precision="highest"), EXCLUDED)
    right = jnp.where(sought[:, None] == passages, scores, EXCLUDED)
    return jax.nn.logsumexp(scores, axis=1) - jax.nn.logsumexp(right, axis=1), sought >= 0


def pair_targets(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the queries and then the passages: the number of the passage that each seeks, and that it is; or -1."""
    none = np.full_like(numbers, -1)
    return np.concatenate([numbers, none]), np.concatenate([none, numbers])


def tokenize(
    model: nnx.Module, queries: np.ndarray, passages: np.ndarray, options: argparse.Namespace
) -> tuple[list[list[np.ndarray]], str]:
    """The ids of both columns, and the pooling. Refuses a model whose `embed` is not what would be trained."""
    loaded = jax_ops.load(model)
    if "embed" not in loaded.tasks:
        raise ValueError(f"{options.model}: this model does not embed")
    pooling, named = loaded.describe()["pooling"], loaded.describe()["prompts"]
    if named and None in (options.query_prompt, options.passage_prompt):
        advice = "give their texts as --query-prompt and --passage-prompt, or '' for none"
        raise ValueError(f"{options.model} has the prompts {', '.join(named)}: {advice}")
    sides = (queries, options.query_prompt or ""), (passages, options.passage_prompt or "")
    columns = [loaded.tokenize([prompt + text for text in texts], options.max_length) for texts, prompt in sides]

    first_pair = Ragged.from_list([column[0] for column in columns])
    trained = jax.jit(unit_vectors, static_argnames="pooling")(model, first_pair, pooling)
    for vector, (texts, prompt) in zip(np.asarray(trained), sides, strict=True):
        served = loaded.embed(texts[0], prompt=prompt, max_length=options.max_length, normalize=True)
        if served.shape != vector.shape or served @ vector < 0.999:
            extras = "a Dense module, truncate_dim, a chat template or include_prompt: false"
            raise ValueError(f"{options.model}: this example trains plain pooling, but the model has {extras}")
    return columns, pooling


def report(
    when: str, model: nnx.Module, queries: np.ndarray, passages: np.ndarray, options: argparse.Namespace
) -> None:
    """How well each query finds its own among all these passages."""
    corpus, right = np.unique(passages, return_inverse=True)
    embed = functools.partial(jax_ops.load(model).embed, max_length=options.max_length, normalize=True)
    candidates = embed(corpus, prompt=options.passage_prompt or "")
    scores = (candidates @ query for query in embed(queries, prompt=options.query_prompt or ""))
    ranks = np.array([np.sum(row >= row[i]) for row, i in zip(scores, right, strict=True)])
    figures = f"recall@1 {np.mean(ranks == 1):.3f}, recall@10 {np.mean(ranks <= 10):.3f}, MRR {np.mean(1 / ranks):.3f}"
    print(f"{when}: {figures} ({len(ranks)} held-out queries, {len(corpus)} passages)", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "query", "passage")
    parser.set_defaults(batch_tokens=8192)  # more pairs in a step are more negatives
    parser.add_argument("--query-prompt", help="goes before each query")
    parser.add_argument("--passage-prompt", help="goes before each passage")
    parser.add_argument("--held-out", type=float, default=0.1, help="the share of the passages that is not trained on")
    options = parser.parse_args(arguments)
    with preparing(parser, options.output):
        columns = read_columns(options, "query", "passage", filled=["query", "passage"])
        queries, passages = (np.array(column, object) for column in columns)
        distinct, numbers = np.unique(passages, return_inverse=True)
        count = options.held_out * len(distinct)
        if not 2 <= count <= len(distinct) - 2:
            raise ValueError(
                f"{options.data}: --held-out must leave two passages or more on each side, of these {len(distinct)}"
            )
        is_held = np.random.default_rng(options.seed).permutation(len(distinct))[numbers] < round(count)
        model = models.from_pretrained(options.model, dtype=fast_dtype(), param_dtype="float32")
        ids, pooling = tokenize(model, queries[~is_held], passages[~is_held], options)

    report("before", model, queries[is_held], passages[is_held], options)
    losses = functools.partial(contrastive_losses, pooling)
    model = train(model, ids, pair_targets(numbers[~is_held]), losses, options)
    model.save_pretrained(options.output)
    report("after", model, queries[is_held], passages[is_held], options)


if __name__ == "__main__":
    main()
