"""Our route for large matrix products on a CPU, beneath nn.Linear."""

from torch import nn

from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import mix_in
from fastdetr.nn.stock import FastLinear


def replace_linear(module: nn.Module) -> str | None:
    """For PyTorch's own class, while it is on the CPU."""
    if type(module) is not nn.Linear or not module.weight.is_cpu:
        return None
    mix_in(module, FastLinear)
    return "oneDNN for large products on a CPU"


REPLACERS: list[Replacer] = [Replacer("linear", replace_linear)]
