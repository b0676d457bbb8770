"""Describes the public names as JSON, and tells which changes to them would break a caller."""

import dataclasses
import importlib
import inspect
from inspect import Parameter

from flax import nnx

import jax_ops
from jax_ops.models import Bert, Bloom, Gpt2, Llama
from tests.compatibility.release import CHECKPOINTS

PACKAGES = ("jax_ops", "jax_ops.models")
TASKS = {"embed", "rerank", "answer", "classify", "generate"}

_BY_POSITION = (Parameter.POSITIONAL_ONLY.name, Parameter.POSITIONAL_OR_KEYWORD.name)
_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD.name, Parameter.KEYWORD_ONLY.name)
_VARIADIC = (Parameter.VAR_POSITIONAL.name, Parameter.VAR_KEYWORD.name)


def describe_package(name):
    package = importlib.import_module(name)
    entries = {}
    for public in package.__all__:
        value = getattr(package, public)
        entries[public] = describe_class(value) if inspect.isclass(value) else describe_value(value)
    return entries


def describe_instances():
    """What only an instance shows: the attributes of the modules, and the members of what `load` returns."""
    entries = {}
    for kind, name in (Bert, "bert-classifier"), (Gpt2, "gpt2"), (Llama, "llama"), (Bloom, "bloom"):
        module = kind.from_pretrained(CHECKPOINTS / name)
        entries[f"{kind.__name__}()"] = {"members": {member: {} for member in _public_members(module)}}
    for name in "bert", "bert-reranker", "roberta-answerer", "distilbert-classifier", "gpt2":
        model = jax_ops.load(CHECKPOINTS / name)
        refused = TASKS - set(model.tasks)  # these only raise, whatever their arguments
        members = {
            member: {} if member in refused else describe_value(getattr(model, member))
            for member in _public_members(model)
        }
        entries[f"load({name})"] = {"members": members}
    return entries


def describe_class(kind):
    members = {member: describe_value(getattr(kind, member)) for member in _public_members(kind)}
    members["__init__"] = describe_value(kind.__init__)
    if "__call__" in dir(kind):
        members["__call__"] = describe_value(kind.__call__)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return {"members": members, "fields": fields}


def describe_value(value):
    if not callable(value):
        return {}
    return {"parameters": [_describe_parameter(each) for each in inspect.signature(value).parameters.values()]}


def _describe_parameter(parameter):
    default = {} if parameter.default is Parameter.empty else {"default": repr(parameter.default)}
    return {"name": parameter.name, "kind": parameter.kind.name, **default}


def _public_members(value):
    """Without those that Flax gives every module, which are Flax's to keep."""
    return [name for name in dir(value) if not name.startswith("_") and not hasattr(nnx.Module, name)]


def breaks(now, then):
    """A line for each way in which a program that works with the entries `then` may fail with the entries `now`."""
    lines = []
    for name, old in then.items():
        if name not in now:
            lines.append(f"{name} is gone")
            continue
        new = now[name]
        lines += [f"{name}.{line}" for line in breaks(new.get("members", {}), old.get("members", {}))]
        fields = old.get("fields", [])
        if new.get("fields", [])[: len(fields)] != fields:
            lines.append(f"{name}: its first fields are no longer {', '.join(fields)}")
        if "parameters" in old and "parameters" not in new:
            lines.append(f"{name}: it is no longer a function")
        elif "parameters" in old:
            lines += [f"{name}: {line}" for line in _parameter_breaks(new["parameters"], old["parameters"])]
    return lines


def _parameter_breaks(now, then):
    by_position = [new for new in now if new["kind"] in _BY_POSITION]
    by_keyword = {new["name"]: new for new in now if new["kind"] in _BY_KEYWORD}
    successors = []
    for position, old in enumerate(then):
        name, kind = old["name"], old["kind"]
        if kind in _VARIADIC:
            if kind not in [new["kind"] for new in now]:
                yield f"it no longer takes further {name}"
            continue
        in_its_place = by_position[position] if position < len(by_position) else None
        new = by_keyword.get(name) if kind in _BY_KEYWORD else in_its_place
        successors.append(new)
        if new is None:
            yield f"{name} is gone"
        elif kind in _BY_POSITION and new is not in_its_place:
            yield f"{name} has left its position"
        elif "default" in old and new.get("default") != old["default"]:
            yield f"the default of {name} is no longer {old['default']}"
    for new in now:
        if new not in successors and new["kind"] not in _VARIADIC and "default" not in new:
            yield f"the new {new['name']} has no default"
