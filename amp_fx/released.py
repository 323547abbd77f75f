"""The earlier names of modules that have moved. Programs and pickled graphs still import them."""

import importlib
import sys

_MOVED = {
    "choosing": "autotune",
    "passes.narrow": "passes.plan.dtypes",
    "dtypes": "policy.formats",
    "compat.lowering": "compat.inductor",
    "compat.tuning": "compat",
    "passes.identify": "passes.graph.nodes",
    **{
        f"passes.{name}": f"passes.{folder}.{name}"
        for folder, names in {
            "graph": "aliasing aten_graph examples",
            "canonical": "equivalents inline tracing",
            "plan": "cost_model costs dataflow roles",
            "apply": "masks scripting sliced_casts subgraphs verify",
            "gpu": "low_inputs wide_matmul",
        }.items()
        for name in names.split()
    },
}

for _old, _new in _MOVED.items():
    _module = sys.modules[f"amp_fx.{_old}"] = importlib.import_module(f"amp_fx.{_new}")
    _parent, _, _name = f"amp_fx.{_old}".rpartition(".")
    setattr(sys.modules[_parent], _name, _module)
