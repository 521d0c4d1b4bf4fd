from collections.abc import Sequence

has_cuda: bool

class Batch:
    def __init__(
        self,
        cost: int,
        shape: Sequence[int],
        strides: Sequence[int],
        is_double: bool,
        num_targets: int,
        count_strides: Sequence[int],
        query_of_target: int,
        status: int,
        auction: bool,
        /,
    ) -> None: ...

class DeformableAttention:
    def __init__(
        self,
        *,
        value: int,
        shape: Sequence[int],
        strides: Sequence[int],
        locations: int,
        weights: int,
        references: int,
        reference_size: int,
        point_scales: int,
        queries: int,
        levels: Sequence[tuple[int, int, int]],
        discrete: bool,
    ) -> None: ...
    def forward(self, *, output: int, threads: int, instruction_set: str) -> None: ...
    def backward(
        self,
        *,
        grad_output: int,
        grad_value: int,
        grad_locations: int,
        grad_weights: int,
        grad_references: int,
        threads: int,
        instruction_set: str,
    ) -> None: ...

def cpu_instruction_sets() -> list[str]: ...
def solve_on_cpu(batch: Batch, threads: int, instruction_set: str, /) -> None: ...
def cuda_workspace_bytes(batch: Batch, /) -> int: ...
def check_cuda_kernel_loads(device: int, /) -> None: ...
def solve_on_cuda(batch: Batch, workspace: int, device: int, stream: int, /) -> None: ...
def mix_winograd_filters(weight: int, filters: int, channels: int, features: int, threads: int, /) -> None: ...
def winograd_convolve(
    addresses: Sequence[int], sizes: Sequence[int], threads: int, instruction_set: str, /
) -> None: ...
def match_cost(
    *,
    addresses: Sequence[int],
    sizes: Sequence[int],
    focal: bool,
    cost_class: float,
    cost_l1: float,
    cost_giou: float,
    alpha: float,
    gamma: float,
    iou_eps: float,
    threads: int,
    instruction_set: str,
) -> None: ...
def score_negatives(
    *,
    logits: int,
    sums: int,
    slopes: int,
    rows: int,
    classes: int,
    weight: float,
    gamma: float,
    focus_is_constant: bool,
    threads: int,
    instruction_set: str,
) -> None: ...
