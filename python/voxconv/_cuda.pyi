from voxconv._ops import conv

TOOLCHAIN: str

class Op:
    def __init__(self, op: conv.Conv, /) -> None: ...

def launch(kernel: str, op: Op, addresses: dict[str, int], splits: int, stream: int) -> None: ...
def launch_experiment(
    op: Op,
    addresses: dict[str, int],
    stream: int,
    analytic: bool,
    no_beta_scaling: bool,
    beta: float,
    packed_bias: bool,
) -> None: ...
