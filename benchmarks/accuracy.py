"""What float8 costs: the cosines of a model's embeddings to its float32 ones. Prints JSON Lines.

    python -m benchmarks.accuracy sentence-transformers/all-MiniLM-L6-v2 intfloat/e5-small-v2

The texts are the first paragraphs of docstrings in Python's standard library.
"""

import argparse
import importlib
import inspect
import json

import jax

import jax_ops

MODULES = "argparse calendar decimal email.message logging os pathlib shutil smtplib statistics tarfile threading"
TEXTS = 256


def texts() -> list[str]:
    members = [member for name in MODULES.split() for _, member in inspect.getmembers(importlib.import_module(name))]
    methods = [method for member in filter(inspect.isclass, members) for _, method in inspect.getmembers(member)]
    docs = (inspect.getdoc(function) or "" for function in filter(inspect.isfunction, members + methods))
    paragraphs = sorted({" ".join(doc.split("\n\n")[0].split()) for doc in docs} - {""})
    return paragraphs[:: len(paragraphs) // TEXTS][:TEXTS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="hub ids or folders")
    models, paragraphs = parser.parse_args().models, texts()
    for model in models:
        wide, narrow = (
            jax_ops.load(model, **options).embed(paragraphs, normalize=True)
            for options in ({"dtype": "float32"}, {"quantize": "float8"})
        )
        cosines = (wide * narrow).sum(axis=1)
        facts = {"mean": round(float(cosines.mean()), 4), "least": round(float(cosines.min()), 4)}
        print(json.dumps({"model": model, "device": jax.devices()[0].device_kind, **facts}), flush=True)


if __name__ == "__main__":
    main()
