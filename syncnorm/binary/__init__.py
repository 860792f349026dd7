"""Binary weights with stochastic quantization (Dong et al., BMVC 2017)."""

from syncnorm.binary.conversion import convert
from syncnorm.binary.layers import BinaryConv2d, BinaryLinear
from syncnorm.binary.packing import pack, unpack
from syncnorm.binary.schedule import RatioSchedule

__all__ = ["BinaryConv2d", "BinaryLinear", "RatioSchedule", "convert", "pack", "unpack"]
