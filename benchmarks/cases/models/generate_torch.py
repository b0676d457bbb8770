"""A greedy GPT-2 step in PyTorch: transformers as it comes, and a static cache, compiled, in a CUDA graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases.models.encoder_torch import Pairs, layer_weights
from benchmarks.harness import Row, Timer, sizes
from benchmarks.harness.sizes import FEW_NEW_TOKENS, GPT2, GPT2_VOCABULARY, MANY_NEW_TOKENS, PROMPT_TOKENS
from benchmarks.harness.timing import Run
from benchmarks.harness.torch_side import DEVICE, compiled, rand, repeat

CAPACITY = -(-(PROMPT_TOKENS + MANY_NEW_TOKENS) // 16) * 16


def rows() -> Iterator[Row]:
    for batch in sizes.GENERATION_BATCHES:
        case = f"generate/gpt2/batch{batch}"
        yield Row(f"{case}/static-compiled-graph", _static, batch, F.linear, F.scaled_dot_product_attention)
        # Written as sums, products become the compiler's own kernels, fused with their neighbours.
        yield Row(
            f"{case}/static-compiled-graph-sums", _static, batch, _linear_as_sum if batch == 1 else F.linear, _attend
        )
        yield Row(f"{case}/transformers", _transformers, batch)


def _linear_as_sum(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (x[:, None] * weight).sum(-1) + bias


def _attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    scores = (q * keys).sum(-1) * q.shape[-1] ** -0.5 + mask[0]
    return (scores.softmax(-1)[..., None] * values).sum(-2)


def _embed(tokens: Tensor, position: Tensor, table: Tensor, positions: Tensor, norm: Any) -> tuple[Tensor, ...]:
    x = table[tokens] + positions[position]
    mask = torch.where(torch.arange(CAPACITY, device=DEVICE) <= position, 0, -torch.inf).to(x.dtype)
    return x, F.layer_norm(x, x.shape[-1:], *norm), mask.view(1, 1, 1, -1)


def _block(
    linear: Callable[..., Tensor],
    attend: Callable[..., Tensor],
    x: Tensor,
    normed: Tensor,
    position: Tensor,
    mask: Tensor,
    keys: Tensor,
    values: Tensor,
    linears: Pairs,
    norms: Pairs,
) -> tuple[Tensor, Tensor]:
    """It ends with the next block's norm, which the compiler then fuses with the residual sum."""
    q, k, v = linear(normed, *linears[0]).view(len(x), 3, GPT2.heads, 1, -1).unbind(1)
    keys[:, :, position], values[:, :, position] = k, v
    x = x + linear(attend(q, keys, values, mask).reshape(x.shape), *linears[1])
    wide = F.gelu(linear(F.layer_norm(x, x.shape[-1:], *norms[0]), *linears[2]), approximate="tanh")
    x = x + linear(wide, *linears[3])
    return x, F.layer_norm(x, x.shape[-1:], *norms[1])


def _choose(normed: Tensor, table: Tensor, tokens: Tensor, position: Tensor, history: Tensor) -> None:
    tokens.copy_(F.linear(normed, table)[:, :GPT2_VOCABULARY].argmax(-1))
    history[:, position] = tokens[:, None]
    position.add_(1)


def _step_timer(load: Callable[[int], Run]) -> Timer:
    return Timer(lambda: load(MANY_NEW_TOKENS), MANY_NEW_TOKENS - FEW_NEW_TOKENS, baseline=lambda: load(FEW_NEW_TOKENS))


def _static(batch: int, linear: Callable[..., Tensor], attend: Callable[..., Tensor]) -> Timer:
    """The prompt's part of the cache is random: prefill takes the same time in both runs, and drops out."""
    embed, block, choose = map(compiled, (_embed, _block, _choose))
    table = rand(-(-GPT2_VOCABULARY // 64) * 64, GPT2.hidden, scale=0.02)  # padded, or cuBLAS takes a slow kernel
    positions, first_norm = rand(1024, GPT2.hidden, scale=0.02), (rand(GPT2.hidden), rand(GPT2.hidden))
    cache = lambda: rand(batch, GPT2.heads, CAPACITY, GPT2.hidden // GPT2.heads)
    layers = [(cache(), cache(), *layer_weights(GPT2.hidden)) for _ in range(GPT2.depth)]
    tokens, position, history = (
        torch.zeros(shape, dtype=torch.long, device=DEVICE) for shape in (batch, 1, (batch, CAPACITY))
    )

    def step() -> None:
        x, normed, mask = embed(tokens, position, table, positions, first_norm)
        for layer in layers:
            x, normed = block(linear, attend, x, normed, position, mask, *layer)
        choose(normed, table, tokens, position, history)

    def load(new_tokens: int) -> Run:
        position.fill_(PROMPT_TOKENS)
        replay = repeat(step)

        def run(times: int) -> None:
            for _ in range(times):
                position.fill_(PROMPT_TOKENS)
                replay(new_tokens - 1)  # the first token comes from the prefill

        return run

    repeat(step, graph=False)
    return _step_timer(load)


def _transformers(batch: int) -> Timer:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=GPT2_VOCABULARY, n_layer=GPT2.depth, n_embd=GPT2.hidden, n_head=GPT2.heads)
    model = GPT2LMHeadModel(config).to(DEVICE, torch.bfloat16).eval()
    ids = torch.randint(GPT2_VOCABULARY, (batch, PROMPT_TOKENS), device=DEVICE)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    return _step_timer(
        lambda count: repeat(lambda: model.generate(ids, min_new_tokens=count, max_new_tokens=count, **options), False)
    )
