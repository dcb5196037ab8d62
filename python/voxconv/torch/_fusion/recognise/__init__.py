"""From a call of one of PyTorch's functions to the step that it is, if we know it.

A recogniser has its function's own arguments. It returns a `Step`, or a list of them for a function
with several results; or its input, for a call that does nothing; or None. It need not look for
mistakes, because the function itself is also tried, on tensors without values.
"""

from voxconv.torch._fusion.recognise import arithmetic, layers, movements  # noqa: F401
from voxconv.torch._fusion.recognise.readers import only_reads
from voxconv.torch._fusion.recognise.table import DESCRIPTIONS, RECOGNISERS

__all__ = ["DESCRIPTIONS", "RECOGNISERS", "only_reads"]
