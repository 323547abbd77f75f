"""The device types that amp_fx has kernels or passes for."""

from amp_fx import compat
from amp_fx.passes import experts
from amp_fx.passes.cpu import CPU
from amp_fx.passes.device import Device
from amp_fx.passes.gpu import GPU

_OTHER = Device(kernels=(experts.KERNEL,))
DEVICES = {"cpu": CPU, "cuda": GPU}
DEVICES |= {name: _OTHER for name in compat.autocast_devices() if name not in DEVICES}
