"""Which files that are not in the Hugging Face cache could change a model's results.

Another library fetches only the files that it reads. Without a network, a file that is not there may then be one that
the model does not have, or one that nobody asked for.
"""

from collections.abc import Callable, Mapping

from jax_ops.checkpoint import files

_WITHOUT_SENTENCE_MODULES = ("ForTokenClassification", "ForQuestionAnswering", "ForCausalLM", "LMHeadModel")


def could_matter(
    name: str, is_listed: bool, config: Mapping[str, object], content: Callable[[str], bytes | None]
) -> bool:
    """Whether the lack of a file is worth a word to the user.

    Args:
        is_listed: The model is known to have the file. Otherwise the cache does not tell.
        content: Reads another file from the cache, or gives None.
    """
    if name in files.VOCABULARIES:  # tokenizer.json stands in for them
        return is_listed and content(files.TOKENIZER) is None
    if name == files.CHAT_TEMPLATE:  # without any template, a chat is an error anyway
        return is_listed or b'"chat_template"' in (content(files.TOKENIZER_CONFIG) or b"")
    if name in (files.TOKENIZER, *files.TOKEN_LISTS):  # without the config, its own gap tells of the tokenizer
        return is_listed or content(files.TOKENIZER_CONFIG) is not None
    if name == files.MODULES:
        return is_listed or _may_have_modules(config)
    if name in (files.SENTENCE_USAGE, *files.SENTENCE_CONFIGS):  # they count only beside modules.json
        is_usual = name not in files.SENTENCE_CONFIGS[1:]
        return content(files.MODULES) is not None and (is_listed or is_usual)
    return is_listed or name in (files.TOKENIZER_CONFIG, files.GENERATION_CONFIG)


def consequence(name: str) -> str:
    if name == files.MODULES:
        return "the pooling, normalising, prompt and length limit may not be the model's"
    if name == files.GENERATION_CONFIG:
        return "generation may not stop at the model's end tokens"
    return "the results may not be the model's"


def _may_have_modules(config: Mapping[str, object]) -> bool:
    """sentence-transformers makes embedders and rerankers. Of models with a head, that leaves those of one label."""
    architectures = str(config.get("architectures"))
    if "ForSequenceClassification" in architectures:
        labels = config.get("id2label")
        return len(labels) == 1 if isinstance(labels, dict) else config.get("num_labels") == 1
    return not any(head in architectures for head in _WITHOUT_SENTENCE_MODULES)
