"""Every private torch API that amp_fx uses, and all that differs between torch versions.

Dynamo and Inductor are imported on first use, because importing them takes seconds.
"""

# ruff: noqa: F403
from torch.utils import _pytree as pytree  # noqa: F401

from amp_fx.compat.autograd import *
from amp_fx.compat.dispatcher import *
from amp_fx.compat.dynamo import *
from amp_fx.compat.inductor import *
from amp_fx.compat.isolation import *
from amp_fx.compat.modules import *
from amp_fx.compat.sizes import *
from amp_fx.compat.tensors import *
from amp_fx.compat.version import *
