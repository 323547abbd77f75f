"""Regional compilation: the like blocks of a graph are compiled once.

The graph has been planned and rewritten whole. It is then cut into pieces, one for each block, and
pieces with the same ops, precisions and kinds of input share their compiled code.
"""

from amp_fx.regional.program import Program, Region, split

__all__ = ["Program", "Region", "split"]
