"""The earlier names of modules that have moved. Programs and pickled graphs still import them."""

import importlib
import sys

_MOVED = {
    "choosing": "autotune",
    "dtypes": "policy.formats",
    "passes.examples": "passes.graph.examples",
    "passes.dataflow": "passes.plan.dataflow",
    "passes.scripting": "passes.apply.scripting",
}

for _old, _new in _MOVED.items():
    _module = sys.modules[f"amp_fx.{_old}"] = importlib.import_module(f"amp_fx.{_new}")
    _parent, _, _name = f"amp_fx.{_old}".rpartition(".")
    setattr(sys.modules[_parent], _name, _module)
