"""Times what the host does in an eager call of an op, forward and backward. It needs no GPU.

The kernels are compiled for sm_90 and go through Triton's real dispatch, on small CPU tensors; only the last call,
into the driver, is left out. To compare checkouts, run this file with each on PYTHONPATH.
"""

import timeit

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import fastdetr
from fastdetr import ops


class StubDriver:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def launch_nothing():
    triton.runtime.driver.set_active(StubDriver())
    CompiledKernel._init_handles = lambda kernel: None
    CompiledKernel.run = staticmethod(lambda *arguments: None)
    import fastdetr.kernels.add_layer_norm
    import fastdetr.kernels.attention
    import fastdetr.kernels.bias_relu  # noqa: F401

    # Set after the kernels are defined, this only makes fastdetr accept CPU tensors.
    triton.knobs.runtime.interpret = True


def forward_and_backward(function, *shapes):
    inputs = [torch.zeros(shape, dtype=torch.float16, requires_grad=True) for shape in shapes]
    grad = torch.zeros_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def main():
    launch_nothing()
    heads, rows, padding = (1, 1, 4, 32), (4, 256), torch.zeros(1, 4, dtype=torch.bool)
    with fastdetr.backend("fused"):
        calls = {
            "attention": forward_and_backward(lambda *qkv: ops.attention(*qkv, key_padding_mask=padding), *[heads] * 3),
            "add_layer_norm": forward_and_backward(ops.add_layer_norm, rows, rows, 256, 256),
            "bias_relu": forward_and_backward(ops.bias_relu, rows, 256),
            "PyTorch's attention on the CPU": forward_and_backward(F.scaled_dot_product_attention, *[heads] * 3),
            "PyTorch's relu on the CPU": forward_and_backward(torch.relu, rows),
        }
        for name, call in calls.items():
            call()
            print(f"{name}: {1e4 * min(timeit.repeat(call, number=100, repeat=30)):.0f} us")


if __name__ == "__main__":
    main()
