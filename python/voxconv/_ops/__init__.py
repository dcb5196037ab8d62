"""What is to be computed: the ops, how arguments become one, and what it costs."""

from voxconv._ops.conv import Axis, Conv, Epilogue
from voxconv._ops.cost import Cost, Peaks
from voxconv._ops.features import Features, Op
from voxconv._ops.norm import Measure, Norm, Normalization, Statistics
from voxconv._ops.operands import Operands
from voxconv._ops.options import Keywords, Options
from voxconv._ops.tensors import map_tensors, tensors_of
from voxconv._ops.validate import canonical
