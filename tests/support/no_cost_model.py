"""The shared helpers with the cost model off, for tests whose subject is tiny by design.

All that the policy allows is lowered, on the device of the test's own tensors.
"""

import functools

from tests import support

_OPTIONS = {"cost_model": False, "target": None, "kernels": None}

compiled = functools.partial(support.compiled, **_OPTIONS)
rewritten = functools.partial(support.rewritten, **_OPTIONS)
planned = functools.partial(support.planned, **_OPTIONS)
