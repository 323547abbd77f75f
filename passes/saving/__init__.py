"""The `save_dtype` option: passes over the tensors that forward saves for backward.

The modules here import Inductor, so they are imported only when a graph needs them.
"""

from amp_fx.passes.context import Context

INNER_BACKENDS = ("inductor", "aot_eager")  # those whose partitioner amp_fx can replace


def warn_if_idle(context: Context) -> None:
    options = context.options.planned
    if options.save_dtype and context.is_training and options.inner not in INNER_BACKENDS:
        context.warn(
            "save_dtype has no effect here, because it edits what a partitioner saves for "
            "backward. It needs torch.compile with inner='inductor' or inner='aot_eager'."
        )
