from voxconv._backends.cuda.norms import Split
from voxconv._ops import conv, norm

TOOLCHAIN: str

class Op:
    def __init__(self, op: conv.Conv, /) -> None: ...

class NormOp:
    def __init__(self, op: norm.Norm | norm.Statistics, /) -> None: ...

def launch_norm(
    op: NormOp, split: Split, workspace: str | None, addresses: dict[str, int], stream: int
) -> None: ...
def launch_statistics(
    op: NormOp, split: Split, workspace: str | None, addresses: dict[str, int], stream: int
) -> None: ...
def launch_trilinear(op: NormOp, addresses: dict[str, int], stream: int) -> None: ...
def launch(kernel: str, op: Op, splits: int, addresses: dict[str, int], stream: int) -> None: ...
def launch_experiment(
    op: Op,
    addresses: dict[str, int],
    stream: int,
    analytic: bool,
    no_beta_scaling: bool,
    beta: float,
    packed_bias: bool,
) -> None: ...
