import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

import jax_ops
from jax_ops import Generation
from tests.fixtures.decoder_files import BEAMS, FAMILIES, FOLDER, NEW_TOKENS, column, copy, loaded, records


def ids_of(generations):
    return [generation.ids for generation in generations]


def assert_equals_transformers(model, expected):
    prompts = [record["prompt"] for record in expected]
    greedy = [Generation(record["text"], record["greedy"], record["finish_reason"]) for record in expected]
    assert model.generate(prompts, NEW_TOKENS) == greedy
    assert ids_of(model.generate(prompts, NEW_TOKENS, BEAMS)) == [record["beams"] for record in expected]


@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_and_beams_equal_transformers(family, where):
    assert_equals_transformers(loaded(family), records(family))


@pytest.mark.hub
def test_real_model_equals_transformers():
    [(name, expected)] = json.loads((FOLDER / "hub.json").read_text("utf-8")).items()
    assert_equals_transformers(jax_ops.load(name, dtype="float32"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_picks_tokens_that_float32_finds_nearly_the_likeliest(family):
    exact, rounded = loaded(family)._module, jax_ops.load(FOLDER / family)
    pairs = list(zip(column(family, "ids"), ids_of(rounded.generate(column(family, "prompt"), 12)), strict=True))
    whole = jax_ops.Ragged.from_list([prompt + new_ids for prompt, new_ids in pairs])
    for (prompt, new_ids), logits in zip(pairs, exact.logits(exact(whole)).to_list(), strict=True):
        logits = np.asarray(logits)[len(prompt) - 1 : -1]
        assert (logits.max(-1) - logits[np.arange(len(logits)), new_ids]).max() < 0.25 * logits.std()


def test_prompts_alone_in_turn_and_from_threads_give_the_same():
    prompts, frugal = column("gpt2", "prompt"), jax_ops.load(FOLDER / "gpt2", dtype="float32", max_batch_tokens=1)
    assert ids_of(frugal.generate(iter(prompts), NEW_TOKENS, BEAMS)) == column("gpt2", "beams")
    assert ids_of(frugal.stream("generate", iter(prompts), max_new_tokens=NEW_TOKENS)) == column("gpt2", "greedy")
    with ThreadPoolExecutor(4) as pool:
        alone = pool.map(lambda prompt: loaded("gpt2").generate(prompt, NEW_TOKENS), prompts * 3)
        assert ids_of(alone) == column("gpt2", "greedy") * 3
    assert loaded("gpt2").generate([]) == []


def test_a_seed_repeats_its_samples_however_they_are_batched():
    def sample(model, seed):
        return ids_of(model.generate(["The kettle"] * 8, NEW_TOKENS, temperature=2, top_k=50, top_p=0.95, seed=seed))

    first = sample(loaded("gpt2"), 7)
    assert first == sample(jax_ops.load(FOLDER / "gpt2", dtype="float32", max_batch_tokens=1), 7)
    assert first != sample(loaded("gpt2"), 8)
    assert len(set(map(tuple, first))) == 8


@pytest.mark.parametrize("num_beams", [1, BEAMS])
def test_streamed_pieces_add_up_to_the_text(num_beams):
    counts = []
    for record in records("gpt2"):
        pieces = []
        result = loaded("gpt2").generate(record["prompt"], NEW_TOKENS, num_beams, on_text=pieces.append)
        assert result.ids == record["greedy" if num_beams == 1 else "beams"]
        assert "".join(pieces) == result.text
        counts.append(len(pieces))
    assert (max(counts) > 1) == (num_beams == 1)


def test_a_continuation_keeps_its_leading_space(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({f"▁w{i}": i for i in range(258)}, "▁w0"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(copy("gpt2", tmp_path) / "tokenizer.json"))
    record = records("gpt2")[4]
    result = jax_ops.load(tmp_path, dtype="float32").generate(" ".join(f"w{i}" for i in record["ids"]), 2)
    assert result.text == "".join(f" w{i}" for i in record["greedy"][:2])


@pytest.mark.parametrize("new_text", ["\n\n\n", "好\n好 a", " a谢"])
@pytest.mark.parametrize("prompt", ["谢谢你", "a 谢", "a"])
def test_characters_that_are_spelled_in_bytes_come_out_whole(prompt, new_text, tmp_path, monkeypatch):
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(copy("llama", tmp_path) / "tokenizer.json"))
    model, new_ids, pieces = jax_ops.load(tmp_path), tokenizer.encode(new_text).ids, []

    def run(bursts, settings, watch):
        for count in range(1, len(new_ids)) if watch else ():
            watch(new_ids[:count])
        return [(ids, new_ids) for burst in bursts for ids in burst]

    monkeypatch.setattr(model._generator, "run", run)
    assert model.generate(prompt).text == model.generate(prompt, on_text=pieces.append).text == new_text
    assert "".join(pieces) == new_text


@pytest.mark.parametrize("option", [{"top_k": 5}, {"top_p": 0.5}], ids=["top_k", "top_p"])
def test_a_limit_on_sampling_without_a_temperature_is_a_warning(option):
    with pytest.warns(UserWarning, match=f"nothing is sampled, so {next(iter(option))} will not count") as caught:
        assert loaded("gpt2").generate("a", 2, **option) == loaded("gpt2").generate("a", 2)
    assert [warning.filename for warning in caught] == [__file__]


def test_a_continuation_stops_at_the_models_limit_with_one_warning():
    with pytest.warns(UserWarning, match="2 of the continuations stopped at the model's limit of 256") as caught:
        results = loaded("llama").generate(["x" * 256, "y" * 255, *"abcdef"], 3)
    assert [(len(result.ids), result.finish_reason) for result in results[:2]] == [(1, "length"), (2, "length")]
    assert len(caught) == 1


def test_a_lone_chat_gives_one_result():
    record = records("llama")[-1]
    assert loaded("llama").generate(record["prompt"], NEW_TOKENS).ids == record["greedy"]


@pytest.mark.parametrize(
    "template, message",
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_in_one_line(template, message, tmp_path):
    (copy("llama", tmp_path) / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match=rf"prompts\[0\] cannot be rendered with the chat template: .*{message}"):
        jax_ops.load(tmp_path).generate([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize(
    "family, prompts, options, message",
    [
        ("gpt2", ["a", "b" * 301], {}, r"prompts\[1\] has 301 tokens, but the model's limit is 300"),
        ("gpt2", ["a", None], {}, r"prompts\[1\] must be a string, got NoneType"),
        ("gpt2", [{"role": "user", "content": "a"}], {}, "the model has no chat template"),
        ("llama", [[{"content": "a"}]], {}, 'a string "role"'),
        ("llama", [[]], {}, "a chat with no messages"),
        ("gpt2", "a", {"max_new_tokens": 0}, "max_new_tokens must be a whole number from 1 on, got 0"),
        ("gpt2", "a", {"temperature": float("nan")}, "temperature must be a number from 0 on, got nan"),
        ("gpt2", "a", {"top_k": 0}, "top_k must be a whole number"),
        ("gpt2", "a", {"top_p": 1.5}, "top_p must be a number above 0 and up to 1, got 1.5"),
        ("gpt2", "a", {"seed": -1}, "seed must be a whole number from 0 on"),
        ("gpt2", "a", {"num_beams": 2, "temperature": 1}, "beam search does not sample"),
        ("gpt2", ["a", "b"], {"on_text": print}, "on_text follows one prompt, got 2"),
    ],
)
def test_bad_request_names_its_cause(family, prompts, options, message):
    with pytest.raises(ValueError, match=message):
        loaded(family).generate(prompts, **options)


def test_a_huge_prompt_is_refused_from_its_start(monkeypatch):
    lengths = []

    def spy(method, as_texts):
        original = getattr(Tokenizer, method)
        record = lambda self, input, **how: lengths.extend(map(len, as_texts(input))) or original(self, input, **how)
        monkeypatch.setattr(Tokenizer, method, record)

    spy("encode", lambda text: [text])
    spy("encode_batch_fast", list)
    with pytest.raises(ValueError, match=r"prompts\[0\] has 4000000 characters, .* limit of 300 tokens"):
        loaded("gpt2").generate("word " * 800_000)
    assert 0 < sum(lengths) < 10_000
