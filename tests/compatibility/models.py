"""What a program gets from the release's checkpoints, through the modules and through the tasks."""

import dataclasses
import json

import jax
import numpy as np
from flax import nnx

import jax_ops
from jax_ops.models import Bert, Bloom, Gpt2, Llama
from tests.compatibility.release import CHECKPOINTS, array_record

ENCODER_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
HEADS = ("classifier", "tagger", "answerer")
ENCODERS = [*ENCODER_FAMILIES, *(f"{family}-{head}" for family in ENCODER_FAMILIES for head in HEADS), "bert-reranker"]
DECODERS = {"gpt2": Gpt2, "llama": Llama, "llama-tied-biased": Llama, "bloom": Bloom}
NAMES = [*ENCODERS, *DECODERS]

TEXTS = ["the ferry is late", "", "Plums, pears and a fig?"]
QUESTION = "who is late"
TASK_CALLS = {  # checkpoint: (task, arguments, options)
    "bert": ("embed", [TEXTS], {}),
    "bert-reranker": ("rerank", [QUESTION, TEXTS], {}),
    "distilbert-classifier": ("classify", [TEXTS], {}),
    "xlm-roberta-classifier": ("classify", [TEXTS], {"max_length": 16}),
    "roberta-answerer": ("answer", [QUESTION, TEXTS], {}),
    "gpt2": ("generate", [TEXTS], {"max_new_tokens": 6}),
    "llama": ("generate", [[{"role": "user", "content": "name a fruit"}]], {"max_new_tokens": 6}),
    "bloom": ("generate", [TEXTS[0]], {"max_new_tokens": 6, "num_beams": 2}),
}

_IDS = np.array([[7, 21, 9, 30, 12], [15, 8, 26, 0, 0]], np.int32)
_MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]], np.int32)
_TYPES = np.array([[0, 0, 0, 1, 1], [0, 1, 1, 0, 0]], np.int32)
_SIZES = ("model_type", "vocab_size", "hidden_size", "num_layers", "num_heads", "intermediate_size", "max_length")


def load_module(name):
    return DECODERS.get(name, Bert).from_pretrained(CHECKPOINTS / name)


def flat_state(module):
    return {"/".join(map(str, path)): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def state_layout(module):
    layout = {}
    for path, variable in flat_state(module).items():
        value = variable.get_value()
        layout[path] = f"{type(variable).__name__} {value.dtype.name}{list(value.shape)}"
    return layout


def new_state_layout(name):
    """Of a module with random weights, in 16 bits, which is what a state is restored into to go on training."""
    config = json.loads((CHECKPOINTS / name / "config.json").read_bytes())
    options = {"dtype": "bfloat16"}
    if name.endswith("classifier"):
        options |= {"labels": 3, "param_dtype": "float32"}
    return state_layout(nnx.eval_shape(lambda: DECODERS.get(name, Bert)(config, rngs=nnx.Rngs(0), **options)))


def module_settings(module):
    labels = {"labels": list(module.labels)} if isinstance(module, Bert) else {}
    return {size: getattr(module.config, size) for size in _SIZES} | labels


@jax.jit(static_argnums=0)
def _outputs(name, module, ids, mask, types):
    hidden = module(ids, mask, token_type_ids=types) if name.startswith("bert") else module(ids, mask)
    outputs = {"hidden": hidden}
    if name in DECODERS:
        outputs["logits"] = module.logits(hidden)[0, -1]
    elif name in ("bert", "roberta", "xlm-roberta"):
        outputs["pool"] = module.pool(hidden)
    elif name.endswith(("classifier", "reranker")):
        outputs["classify"] = module.classify(hidden)
    elif name.endswith(("tagger", "answerer")):
        outputs["token_logits"] = module.token_logits(hidden)[0]
    return outputs


def module_results(name, module):
    return {key: array_record(array) for key, array in _outputs(name, module, _IDS, _MASK, _TYPES).items()}


def task_results(name):
    model = jax_ops.load(CHECKPOINTS / name, dtype="float32", max_batch_tokens=128)
    task, arguments, options = TASK_CALLS[name]
    description = model.describe()
    description["tasks"] = dict.fromkeys(description["tasks"])  # as keys, because a model may gain tasks
    results = {"tasks": dict.fromkeys(model.tasks), "describe": description}
    results[task] = _as_json(getattr(model, task)(*arguments, **options))
    if len(arguments) == 1 and arguments[0] == TEXTS:
        results["stream"] = _as_json(list(model.stream(task, iter(TEXTS), **options)))
    if task != "generate":
        results["tokenize"] = _as_json(model.tokenize(TEXTS))
    return results


def _as_json(result):
    if isinstance(result, list):
        return [_as_json(item) for item in result]
    if dataclasses.is_dataclass(result):
        return {type(result).__name__: json.loads(json.dumps(dataclasses.asdict(result)))}
    return array_record(result)
