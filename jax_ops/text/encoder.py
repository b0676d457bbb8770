"""Gives a model whose tokens see both ways the tasks that its checkpoint has heads for."""

import numpy as np
from numpy.typing import NDArray
from tokenizers import normalizers

from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.models.transformer import Transformer
from jax_ops.text.defaults import read_defaults
from jax_ops.text.inputs import Texts, as_texts
from jax_ops.text.model import Fact, Tasks, TextModel
from jax_ops.text.runner import Runner
from jax_ops.text.tasks.answer import Answerer
from jax_ops.text.tasks.classify import Classifier
from jax_ops.text.tasks.embed import Embedder
from jax_ops.text.tasks.pipeline import Pipeline
from jax_ops.text.tasks.rerank import Reranker
from jax_ops.text.tokenize.reading import read_tokenizer
from jax_ops.text.tokenize.rows import RowMaker
from jax_ops.text.tokenize.settings import TokenizerSettings
from jax_ops.text.tokenize.template import Template


class EncoderModel(TextModel):
    def __init__(
        self,
        family: type[Transformer],
        checkpoint: Checkpoint,
        settings: TokenizerSettings,
        dtype: np.dtype,
        max_batch_tokens: int | None,
    ) -> None:
        tokenizer = read_tokenizer(checkpoint, settings)
        template = Template(checkpoint, tokenizer, settings.gives_token_types)
        module = family.from_pretrained(checkpoint, dtype=dtype)
        defaults = read_defaults(checkpoint, module.config.max_length, settings)
        if defaults.lowercase:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        rows = RowMaker(tokenizer, template)
        self._module = module
        self._runner = Runner(module, template.second_type, max_batch_tokens)
        self._pipeline = Pipeline(checkpoint.name, template, rows, self._runner, defaults, module.config.max_length)
        super().__init__(checkpoint, tokenizer, _tasks(module, self._pipeline, checkpoint.config.get("problem_type")))

    def _facts(self) -> dict[str, Fact]:
        defaults = self._pipeline.defaults
        facts: dict[str, Fact] = {
            "dtype": self._module.dtype.name,
            "embedding_size": self._module.config.hidden_size,
            "max_length": defaults.max_length,
            "max_batch_tokens": self._runner.budget,
            "pooling": defaults.pooling,
            "normalize": defaults.normalize,
        }
        if "classify" in self.tasks:
            facts["labels"] = list(self._module.labels)
        return facts

    def _tokenize(self, texts: Texts, max_length: int | None) -> NDArray[np.int32] | list[NDArray[np.int32]]:
        texts, lone = as_texts("texts", texts)
        bursts = self._pipeline.rows.singles([texts], self._pipeline.text_limit(max_length))
        results = [np.array(ids, np.int32) for rows in bursts for ids, _ in rows]
        return results[0] if lone else results


def _tasks(module: Transformer, pipeline: Pipeline, problem_type: str | None) -> Tasks:
    classes = len(module.labels) if module.classifier else 0
    multi_label = problem_type == "multi_label_classification"
    classifies = classes >= (1 if multi_label else 2) and problem_type != "regression"
    return Tasks(
        embed=Embedder(pipeline, module.config.hidden_size),
        rerank=Reranker(pipeline) if classes == 1 else None,
        answer=Answerer(pipeline) if module.span_head is not None else None,
        classify=Classifier(pipeline, module.labels, multi_label) if classifies else None,
    )
