"""An inference workload under OpenVINO, in bfloat16 where that is fast. The package is optional."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from amp_fx.policy.hardware import Target
from benchmarks.workloads import Workload


class Program(torch.nn.Module):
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


def _converted(workload: Workload) -> Any:
    with torch.no_grad():
        model = load().convert_model(torch.export.export(Program(workload), workload.args))
    model.reshape({i: list(t.shape) for i, t in enumerate(tree_leaves(workload.args))})
    return model


def _arrays(args: Any) -> list[Any]:
    return [t.contiguous().numpy() for t in tree_leaves(args)]


def _compiled(model: Any) -> Callable[..., torch.Tensor]:
    has_bf16 = torch.bfloat16 in Target.of(torch.device("cpu")).fast_dtypes()
    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if has_bf16 else "f32",  # it would emulate bf16
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_CPU_PINNING": False,  # it would outlast the call, and slow the other contenders
    }
    request = load().Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda *args: torch.from_numpy(request.infer(_arrays(args), True, True)[0])


def make_step(workload: Workload) -> Callable[[], list[torch.Tensor]]:
    program = _compiled(_converted(workload))
    return lambda: [program(*workload.args)]


def quantized(workload: Workload, batches: list[Any]) -> Callable[..., torch.Tensor]:
    """Quantize a workload to int8 with NNCF, which calibrates on `batches`."""
    model = _converted(workload)
    import nncf  # after OpenVINO's telemetry is off

    data = nncf.Dataset(batches, lambda batch: dict(enumerate(_arrays(batch))))
    return _compiled(nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER))
