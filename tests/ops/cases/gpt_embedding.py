import numpy as np

import jax_ops
from tests.ops.spec import Args, Spec

VOCABULARY, POSITIONS = 30, 80


def embed(table, pos_table, ids, start_step=1, length=None, prompt_embedding=None, prompt_id_start=np.inf):
    ids = ids[:, :length]
    hidden, output_ids = np.zeros((*ids.shape, table.shape[1])), np.zeros(ids.shape[::-1], np.int32)
    for b, row in enumerate(ids):
        for s, token in enumerate(row):
            hidden[b, s] = table[token] if token < prompt_id_start else prompt_embedding[b][token - prompt_id_start]
            hidden[b, s] += 0 if pos_table is None else pos_table[start_step - 1 + s]
        kept = row[row < prompt_id_start]
        output_ids[: len(kept), b] = kept
    return hidden, output_ids


def embed_after_prompt(table, pos_table, ids, lengths, prompt, prompt_lengths, start_step=1):
    steps = prompt.shape[1] + ids.shape[2]
    hidden, output_ids = np.zeros((*lengths.shape, steps, table.shape[1])), np.zeros((steps, *lengths.shape), np.int32)
    for (b, w), length in np.ndenumerate(lengths):
        start, end = prompt_lengths[b], prompt_lengths[b] + length
        hidden[b, w, :end] = np.concatenate([prompt[b, :start], table[ids[b, w, :length]]])
        hidden[b, w, :end] += 0 if pos_table is None else pos_table[start_step - 1 :][:end]
        output_ids[start:end, b, w] = ids[b, w, :length]
    return hidden, output_ids, lengths + prompt_lengths[:, None]


def tables(d, width, positions):
    return d.floats(VOCABULARY, width), d.floats(POSITIONS, width) if positions else None


def tokens(width, *shape, positions=True, ids=None, **how):
    return lambda d: Args(
        *tables(d, width, positions), d.ints(VOCABULARY, *shape) if ids is None else np.int32(ids), **how
    )


def tuned(width, columns, rows, listed=False, beyond=0, **how):
    """About a third of the ids name one of the `rows[b]` prompt rows."""

    def case(d):
        prompts = [d.floats(count, width) for count in rows]
        slots = np.stack([d.ints(max(count, 1), columns) + beyond for count in rows])
        in_prompt = (d.ints(3, *slots.shape) == 0) & (np.int32(rows)[:, None] > 0)
        ids = np.where(in_prompt, VOCABULARY + slots, d.ints(VOCABULARY, *slots.shape))
        prompt = {"prompt_embedding": prompts if listed else np.stack(prompts), "prompt_id_start": VOCABULARY}
        return Args(*tables(d, width, True), ids, **prompt | how)

    return case


def beams(width, lengths, columns, prompt_lengths, slots, positions=True, prompt_type=None, first_id=0, **how):
    def case(d):
        counts = np.int32(lengths).reshape(len(prompt_lengths), -1 if lengths else 2)
        ids = np.where(
            np.arange(columns) < counts[..., None], first_id + d.ints(VOCABULARY, *counts.shape, columns), -7
        )
        prompt = d.padded(prompt_lengths, slots, width).astype(prompt_type or d.dtype)
        return Args(*tables(d, width, positions), ids, counts, prompt, np.int32(prompt_lengths), **how)

    return case


SPECS = [
    Spec(
        jax_ops.gpt_embedding,
        embed,
        cases={
            "prompt tuning": tuned(16, 9, [4, 4, 4], start_step=np.array(3, np.int32), length=7),
            "a list of prompts": tuned(7, 70, [2, 0, 5], listed=True),
            "wide rows": tokens(1544, 2, 3, start_step=POSITIONS - 2),
            "many sequences": tokens(1, 66_000, 1, positions=False),
            "no sequences": tokens(8, 0, 3),
        },
        transformed=("prompt tuning", "a list of prompts"),
        wrong_values={
            "input_ids holds 30, outside the 30 rows of embedding_table": tokens(8, ids=[[30, -1]]),
            "reach position 80, outside the 80 rows of pos_table": tokens(8, 1, 2, start_step=POSITIONS),
            "start_step counts from 1, got 0": tokens(8, 1, 2, start_step=0),
            "past its sequence's rows of prompt_embedding": tuned(8, 20, [1, 5], listed=True, beyond=1),
        },
        wrong_types={
            "length must be at most the 2 columns of input_ids, got 3": tokens(8, 1, 2, length=3),
            "prompt_id_start is None": tuned(8, 2, [1], prompt_id_start=None),
            r"prompt_embedding\[0\] must have shape \[P, E\] with E = 8": tuned(
                8, 2, [1], prompt_embedding=[np.zeros((2, 9), np.float32)]
            ),
        },
    ),
    Spec(
        jax_ops.gpt_soft_prompt_embedding,
        embed_after_prompt,
        cases={
            "beams": beams(16, [[3, 0], [5, 1], [0, 2]], 5, [2, 3, 0], 3, start_step=np.array(4, np.int32)),
            "float32 prompt": beams(1032, [[2]], 3, [1], 2, prompt_type=np.float32),
            "unaligned rows, no positions": beams(7, [[1, 2]], 2, [2], 2, positions=False),
            "no prompt slots": beams(8, [[2]], 2, [0], 0),
            "no sequences": beams(8, [], 2, [], 2),
        },
        wrong_values={
            "input_lengths holds 900": beams(8, [[900]], 2, [1], 2),
            "prompt_lengths holds 900": beams(8, [[1]], 2, [900], 2),
            "outside the 30 rows of embedding_table": beams(8, [[1]], 2, [1], 2, first_id=9000),
            "reach position 80": beams(8, [[1]], 2, [1], 2, start_step=POSITIONS),
        },
        wrong_types={
            "prompt_embedding must be bfloat16 or float32": beams(8, [[1]], 2, [1], 2, prompt_type=np.float16)
        },
    ),
]
