"""A default compile, and the ops that Inductor was given."""

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass


class Seen(CustomGraphPass):
    """Keeps the calls of the graphs that Inductor goes on to lower."""

    def __init__(self):
        self.calls = []

    def __call__(self, graph):
        self.calls += [(n.target.__name__.split(".")[0], n.args) for n in graph.nodes if is_op(n)]

    def uuid(self):
        return None

    def __deepcopy__(self, memo):
        return self

    def args(self, name):
        return [args for each, args in self.calls if each == name]

    def stock(self):
        matrix = ("mm", "addmm", "bmm", "convolution", "convolution_backward", "scatter_add")
        return [name for name, _ in self.calls if name in matrix or "scaled_dot" in name]


def is_op(node):
    return isinstance(node.target, torch._ops.OpOverload)


def build(program, dynamic=None, **options):
    seen = Seen()
    options = {"post_grad_custom_post_pass": seen, **options}
    return torch.compile(program, backend="amp_fx", options=options, dynamic=dynamic), seen


def step(model, *args, run=None):
    out = (model if run is None else run)(*args)
    weights = torch.linspace(0.5, 1.5, out.numel()).view(out.shape)
    return out, *torch.autograd.grad((out.square() * weights).mean(), list(model.parameters()))
