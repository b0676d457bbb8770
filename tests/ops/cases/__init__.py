"""The table that test_contract.py runs: each module here lists `SPECS` for one family of ops."""

import importlib
import pkgutil

SPECS = [
    spec
    for module in pkgutil.iter_modules(__path__)
    for spec in importlib.import_module(f"{__name__}.{module.name}").SPECS
]
