"""Stand-ins for cuDNN and NCCL, which cannot run against the simulated driver."""

import functools

import torch
import torch.distributed
from torch._prims_common import suggest_memory_format

from simulated_gpu import device


def install():
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    real_init = torch.distributed.init_process_group

    @functools.wraps(real_init)
    def init_process_group(backend=None, *args, **kwargs):
        return real_init("gloo" if backend in (None, "nccl") else backend, *args, **kwargs)

    torch.distributed.init_process_group = init_process_group


def _layout(input, weight):
    """cuDNN works channels-last if either tensor is."""
    own = suggest_memory_format(input)
    return suggest_memory_format(weight) if own == torch.contiguous_format else own


def _launched(shape, like, layout):
    """A new tensor, and one launch that stands for the kernel which fills it."""
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout).zero_()


def convolution(input, weight, bias, **geometry):
    """Allocates and launches as torch does around cuDNN, but for cuDNN's workspace."""
    for other in device.tensors_in([weight, bias]):
        if (other.dtype, other.device) != (input.dtype, input.device):
            raise RuntimeError(f"Input type ({input.type()}) and weight type ({other.type()}) should be the same")
    shapes_only = [torch.empty(tensor.shape, device="meta") for tensor in (input, weight)]
    shape = torch.convolution(*shapes_only, None, *geometry.values()).shape
    layout = _layout(input, weight)
    input, weight = input.contiguous(memory_format=layout), weight.contiguous(memory_format=layout)
    output = _launched(shape, input, layout)
    return output if bias is None else output.zero_()  # torch adds the bias in a launch of its own


def convolution_backward(grad_output, input, weight, output_mask, **geometry):
    layout = _layout(input, weight)
    grad_output, input, weight = (tensor.contiguous(memory_format=layout) for tensor in (grad_output, input, weight))
    return (
        _launched(input.shape, input, layout) if output_mask[0] else None,
        _launched(weight.shape, weight, layout) if output_mask[1] else None,
        _launched(grad_output.shape[1], weight, torch.contiguous_format) if output_mask[2] else None,
    )


LAUNCHES = {"convolution": convolution, "convolution_backward": convolution_backward}
