"""The update rules that lpk comes with, a file for each family. `rule_for` in `../registry.py` says how to add one."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):  # each file registers its own rules
    importlib.import_module(f"{__name__}.{_module.name}")
