"""The ops of a norm. Shapes are NCDHW, and optional fields are features, as in conv.py."""

from typing import NamedTuple

from voxconv._arrays import Tensor


class Measure(NamedTuple):
    """Which statistics give a mean and a factor."""

    kind: str  # "group"; or over the channels of each position, "rms", "l2" or "layer".
    eps: float
    groups: int = 1
    per_frame: bool = False

    @property
    def is_per_position(self) -> bool:
        return self.kind != "group"

    @property
    def is_centred(self) -> bool:
        return self.kind in ("layer", "group")

    def shape(self, input: tuple[int, ...]) -> tuple[int, ...]:
        """That of the means, and of the factors, of an input of this shape."""
        if self.is_per_position:
            return input[0], 1, *input[2:]
        return input[0], self.groups, input[2] if self.per_frame else 1, 1, 1


class Normalization(NamedTuple):
    """activation((x - mean) * factor * scale + shift)

    The four tensors' extents divide those of x, and each is repeated as by nearest upsampling.
    """

    measure: Measure | None = None  # Lowering may put a mean and a factor in its place.
    mean: Tensor | None = None
    factor: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    activation: str = "none"
    slope: float = 0.0


class Norm(NamedTuple):
    """One pass over a tensor. With nothing to normalise, it is a copy."""

    input: Tensor | None  # None stands for zeros.
    normalization: Normalization
    destination: Tensor
    residual: Tensor | None = None  # Added before the activation.
    # The input has half the depth, height and width, and is doubled as PyTorch's "trilinear" does
    # without `align_corners`.
    trilinear: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.destination.shape


class Statistics(NamedTuple):
    """The destination's channels are the means, and then the factors, in float32."""

    input: Tensor
    measure: Measure
    destination: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.input.shape

    # With these two, a back end can read it as it does a Norm.
    @property
    def normalization(self) -> Normalization:
        return Normalization(self.measure)

    @property
    def residual(self) -> None:
        return None
