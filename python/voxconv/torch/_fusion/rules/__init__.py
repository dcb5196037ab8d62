"""Which pending nodes make one call of ours. Only their kinds, settings and shapes count.

A norm, a join, an upsampling or a padding is cheap, so each convolution that reads one takes it in,
whoever else does. What follows a convolution is taken in only if nothing else needs the values in
between.
"""

from voxconv.torch._fusion.rules.convolutions import (
    NOT_UPSAMPLED,
    ConvBlock,
    match_conv,
    match_trilinear,
)
from voxconv.torch._fusion.rules.norms import NormBlock, Term, match_norm
from voxconv.torch._fusion.rules.rewrites import rewritten
from voxconv.torch._fusion.rules.shuffles import Shuffle, match_shuffle

__all__ = [
    "NOT_UPSAMPLED", "ConvBlock", "NormBlock", "Shuffle", "Term", "match_conv", "match_norm",
    "match_shuffle", "match_trilinear", "rewritten",
]  # fmt: skip
