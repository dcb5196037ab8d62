from voxconv._backends.cpu import blocking, methods
from voxconv._ops import conv

class Op:
    def __init__(self, op: conv.Conv, /) -> None: ...

class Costs:
    multiply_add: float
    stored_sum: float
    lane_sum: float
    input_point: float
    output_point: float
    weight_point: float
    cached_floats: int

class InstructionSet:
    name: str
    lanes: int
    max_vectors: int
    costs: Costs
    def spin(self, multiply_adds: int, threads: int) -> None: ...
    def read(self, address: int, floats: int, threads: int) -> None: ...

def instruction_sets() -> list[InstructionSet]: ...

class Convolution:
    packed_floats: int
    workspace_bytes: int
    def __init__(
        self,
        op: Op,
        isa: InstructionSet,
        method: methods.Method,
        blocking: blocking.Blocking,
    ) -> None: ...
    def pack(self, weight: int, packed: int) -> None: ...
    def run(self, op: Op, addresses: dict[str, int], packed: int, on_openmp: bool) -> None: ...
