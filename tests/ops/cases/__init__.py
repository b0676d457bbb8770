"""The table that test_contract.py runs. Each module lists `SPECS` for the module of ops that it is named after."""

import importlib
import pkgutil

SPECS = [
    spec
    for module in pkgutil.iter_modules(__path__)
    for spec in importlib.import_module(f"{__name__}.{module.name}").SPECS
]
