"""An inference workload under OpenVINO in bfloat16, for reference. It is an optional dependency."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.workloads import Workload


class _Program(torch.nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.program = workload.model, workload.program

    def forward(self, *args: Any) -> torch.Tensor:
        return self.program(*args)


def load() -> Any:
    # Without this package OpenVINO falls back to a stub, which sends nothing.
    sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino


def make_step(workload: Workload) -> Callable[[], list[torch.Tensor]]:
    openvino = load()
    with torch.no_grad():
        exported = torch.export.export(_Program(workload), workload.args)
        model = openvino.convert_model(exported)
    inputs = [t.contiguous().numpy() for t in tree_leaves(workload.args)]
    model.reshape({i: list(array.shape) for i, array in enumerate(inputs)})
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would outlast the call, and slow the other contenders
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda: [torch.from_numpy(request.infer(inputs, True, True)[0])]
