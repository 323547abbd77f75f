"""What the steps know beyond the graph in hand."""

import dataclasses
import functools
from collections.abc import Mapping

import torch

from amp_fx import compat
from amp_fx.options import Options
from amp_fx.passes.device import Device
from amp_fx.passes.graph import aliasing
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.graph.module_names import (
    ModuleNames,
    ModulePath,
    ModuleRef,
    Renames,
    path_of,
    refined_path,
)
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.policy import Rule, ops
from amp_fx.policy.hardware import Target, onednn_is_on


@dataclasses.dataclass(frozen=True)
class Context:
    options: Options
    caller: Caller
    devices: Mapping[str, Device]  # by type
    scope: AutocastScope  # at the start of the graph or subgraph
    renames: Renames = ()  # for a body that was traced for another call site's modules
    is_subgraph: bool = False
    is_training: bool = False  # some value of the outermost graph needs a gradient
    warnings: dict[str, None] = dataclasses.field(default_factory=dict)  # shared by subgraphs
    partial_rules: set[Rule] = dataclasses.field(default_factory=set)
    targets: dict[torch.device, Target] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, options: Options, caller: Caller, devices: Mapping[str, Device]) -> "Context":
        return cls(options, caller, devices, caller.autocast)

    @property
    def modules(self) -> ModuleNames:
        return self.caller.modules

    def for_graph(self, infos: NodeInfos) -> "Context":
        computes = (info for info in infos.values() if info.floats and not aliasing.is_view(info))
        is_training = self.is_training or any(info.differentiable for info in computes)
        return dataclasses.replace(self, is_training=is_training)

    def warn(self, message: str) -> None:
        self.warnings[message] = None

    def target(self, device: torch.device) -> Target:
        """The hardware to plan for."""
        if device not in self.targets:
            self.targets[device] = target = self.options.target or Target.of(device)
            if target.device in compat.autocast_devices():  # Dynamo guards it only inside a block
                named = functools.partial(torch.get_autocast_dtype, target.device)
                compat.guard_on(named, "autocast's dtype")
            if target.device == "cpu":
                compat.guard_on(onednn_is_on, "oneDNN is on")
        return self.targets[device]

    def device(self, info: NodeInfo) -> Device:
        assert info.device is not None
        return self.devices.get(self.target(info.device).device, Device())

    def runs_on_cpu(self, device: torch.device) -> bool:
        """Whether a node may rely on what only the CPU's kernels accept."""
        return device.type == self.target(device).device == "cpu"

    def module_of(self, info: NodeInfo) -> ModuleRef:
        uses_weights = info.op in ops.MATRIX or info.op in ops.NORM
        path = refined_path(info.node) if uses_weights else path_of(info.node)
        return self.modules.find(info.node, self.renamed(path))

    def renamed(self, path: ModulePath) -> ModulePath:
        for old, new in self.renames:
            if path[: len(old)] == old:
                return (*new, *path[len(old) :])
        return path
