"""What the steps know beyond the graph in hand."""

import dataclasses

import torch
from torch import fx

from amp_fx import compat
from amp_fx.options import Options
from amp_fx.passes.identify import Step
from amp_fx.passes.regions import Region
from amp_fx.passes.sites import Path, Renames, Site, Sites, path_of, refined_path
from amp_fx.policy import ops
from amp_fx.policy.hardware import Target, onednn_is_on


@dataclasses.dataclass(frozen=True)
class Context:
    options: Options
    region: Region  # at the start of the graph
    sites: Sites
    renames: Renames = ()  # for a body that was traced for another call site's modules
    is_subgraph: bool = False
    warnings: dict[str, None] = dataclasses.field(default_factory=dict)  # shared by subgraphs
    targets: dict[torch.device, Target] = dataclasses.field(default_factory=dict)

    def warn(self, message: str) -> None:
        self.warnings[message] = None

    def target(self, device: torch.device) -> Target:
        """The hardware to plan for."""
        if device not in self.targets:
            self.targets[device] = target = self.options.target or Target.of(device)
            if target.device == "cpu":
                compat.guard_on(onednn_is_on, "oneDNN is on")
        return self.targets[device]

    def runs_on_cpu(self, device: torch.device) -> bool:
        """Whether a node may rely on what only the CPU's kernels accept."""
        return device.type == self.target(device).device == "cpu"

    def site(self, step: Step) -> Site:
        uses_weights = step.op in ops.MATRIX or step.op in ops.NORM
        path = refined_path(step.node) if uses_weights else path_of(step.node)
        return self.sites.site(step.node, self.renamed(path))

    def renamed(self, path: Path) -> Path:
        for old, new in self.renames:
            if path[: len(old)] == old:
                return (*new, *path[len(old) :])
        return path


def source_line(node: fx.Node) -> tuple[str, str]:
    """The innermost ``file:line`` of the user's code behind a node, and the text of that line."""
    frames = (node.stack_trace or "").split('File "')[1:]
    users = [frame for frame in frames if not frame.startswith(torch.__path__[0])] or frames
    if not users:
        return "", ""
    where, _, text = users[-1].partition("\n")
    file, _, rest = where.partition('", line ')
    return f"{file}:{rest.partition(',')[0]}", text.partition("\n")[0].strip()
