"""Which files of a folder belong to a model, in the layouts of transformers and sentence-transformers."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
PICKLED_WEIGHTS = "pytorch_model.bin"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MODULES, GENERATION_CONFIG = "modules.json", "generation_config.json"
TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt")
TOKEN_LISTS = ("special_tokens_map.json", "added_tokens.json")
SENTENCE_USAGE = "config_sentence_transformers.json"
# The settings of sentence-transformers' encoder module. It reads the first of these names that has any.
SENTENCE_CONFIGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

TOKENIZER_SETTINGS = (TOKENIZER, TOKENIZER_CONFIG, *VOCABULARIES, *TOKEN_LISTS, CHAT_TEMPLATE)
SETTINGS = (*TOKENIZER_SETTINGS, GENERATION_CONFIG, MODULES, SENTENCE_USAGE, *SENTENCE_CONFIGS)
DOWNLOADED_SETTINGS = (*SETTINGS, "additional_chat_templates/*.jinja", "[0-9]_*/config.json")
# Only other libraries read these, so they go along with a model that has them, but are not downloaded.
_FOREIGN_SETTINGS = ("tokenizer.model", "sentencepiece.bpe.model", "spiece.model", "chat_template.json")

_MODULE_PATTERNS = ("*.json", "*.txt", "*.safetensors", PICKLED_WEIGHTS)


@dataclasses.dataclass(frozen=True)
class Companions:
    """The tokenizer's and the tasks' files, which a saved copy of a model needs too. Hashable, for a module to hold."""

    files: tuple[tuple[str, bytes], ...] = ()  # path and content
    lacking: tuple[str, ...] = ()  # those that the model has, or may have, and that were not to be had


def is_inside(name: str) -> bool:
    """Whether a path that a checkpoint gives stays within its folder."""
    return not Path(name).is_absolute() and ".." not in Path(name).parts


def module_folders(modules: object) -> dict[str, str]:
    """The subfolders that the content of a modules.json names, each with the class of its module."""
    folders = {}
    for module in modules if isinstance(modules, list) else []:
        path = module.get("path") if isinstance(module, dict) else None
        if isinstance(path, str) and PurePosixPath(path).parts and is_inside(path):
            folders[PurePosixPath(path).as_posix()] = str(module.get("type")).rpartition(".")[2]
    return folders


def module_files(names: Iterable[str], folders: Iterable[str]) -> list[str]:
    """Those of `names` that are the settings or weights of the modules in `folders`."""
    prefixes = tuple(f"{folder}/" for folder in folders)
    inside = (name for name in names if name.startswith(prefixes))
    return [name for name in inside if any(map(PurePosixPath(name).match, _MODULE_PATTERNS))]


def find(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def find_companions(folder: Path, modules: Iterable[str]) -> list[str]:
    """The model's files but for its config and weights. `modules` are the folders of its modules."""
    names = set(find(folder, (*DOWNLOADED_SETTINGS, *_FOREIGN_SETTINGS)))
    for module in modules:
        below = [f"{module}/{name}" for name in find(folder / module, ["**/*"])]
        names.update(module_files(below, [module]))
    return sorted(names)
