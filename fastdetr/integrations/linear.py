"""Our route for large matrix products on a CPU, beneath nn.Linear."""

from typing import Any

from torch import Tensor, nn

from fastdetr.cpu.linear import linear
from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import mix_in


class FastLinear:
    """nn.Linear, which gives its large products on a CPU to oneDNN."""

    def forward(self: Any, input: Tensor) -> Tensor:
        """Maps [..., N] to [..., M]."""
        is_plain = type(input) is Tensor and type(self.weight) is nn.Parameter
        if is_plain and input.is_cpu and not input.is_nested:
            return linear(input, self.weight, self.bias)
        return super().forward(input)  # type: ignore[misc]


def replace_linear(module: nn.Module) -> str | None:
    """For PyTorch's own class, while it is on the CPU."""
    if type(module) is not nn.Linear or not module.weight.is_cpu:
        return None
    mix_in(module, FastLinear)
    return "oneDNN for large products on a CPU"


REPLACERS: list[Replacer] = [Replacer("linear", replace_linear)]
