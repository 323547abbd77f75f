"""What the passes know beyond the graph in hand."""

import dataclasses
from collections.abc import Mapping

import torch

from amp_fx.options import Options
from amp_fx.passes.device import Device
from amp_fx.passes.graph import aliasing, module_names
from amp_fx.passes.graph.autocast import AutocastScope
from amp_fx.passes.graph.caller import Caller
from amp_fx.passes.graph.module_names import ModuleNames, ModulePath, ModuleRef, Renames
from amp_fx.passes.graph.nodes import NodeInfo, NodeInfos
from amp_fx.policy import Rule, ops
from amp_fx.policy.hardware import Target


@dataclasses.dataclass(frozen=True)
class Context:
    """The options and the caller's state for one plan of a graph, and what that plan collects."""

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

    @property
    def fallback_random(self) -> bool:
        """Whether Inductor must draw the same random numbers as eager mode."""
        return self.options.inductor.get("fallback_random", self.caller.fallback_random)

    @property
    def freezes(self) -> bool:
        """Whether ``freeze=True`` holds for this graph."""
        return self.options.freeze is not None and not (self.is_training or self.is_subgraph)

    def for_graph(self, infos: NodeInfos) -> "Context":
        """A copy that knows whether the graph is being trained."""
        computes = (info for info in infos.values() if info.floats and not aliasing.is_view(info))
        # Under no_grad, a slice of a parameter and a parameter that is written still require grad.
        is_training = self.is_training or any(
            info.differentiable and not aliasing.shares_input(info) for info in computes
        )
        return dataclasses.replace(self, is_training=is_training)

    def warn(self, message: str) -> None:
        self.warnings[message] = None

    def target(self, device: torch.device) -> Target:
        """The hardware to plan for."""
        if device not in self.targets:
            given = self.options.target
            is_this_cpu = given == Target("cpu") if given else device.type == "cpu"
            self.targets[device] = self.caller.cpu if is_this_cpu else given or Target.of(device)
        return self.targets[device]

    def target_of(self, info: NodeInfo) -> Target:
        assert info.device is not None
        return self.target(info.device)

    def device(self, info: NodeInfo) -> Device:
        return self.devices.get(self.target_of(info).device, Device())

    def runs_on_cpu(self, device: torch.device) -> bool:
        """Whether a node may rely on what only the CPU's kernels accept."""
        return device.type == self.target(device).device == "cpu"

    def module_of(self, info: NodeInfo) -> ModuleRef:
        """The module that a node belongs to, for rules and for reports."""
        uses_weights = info.op in ops.MATRIX or info.op in ops.NORM
        path_of = module_names.refined_path if uses_weights else module_names.path_of
        return self.modules.find(info.node, self.renamed(path_of(info.node)))

    def renamed(self, path: ModulePath) -> ModulePath:
        """A path of a shared body, as it reads for the call in hand."""
        for old, new in self.renames:
            if path[: len(old)] == old:
                return (*new, *path[len(old) :])
        return path
