"""Values for fastdetr's ops on inputs too large for the interpreter: the kernels launch, and the reference computes.

This wraps the call of an `Op`. `doctor` and the first-use check call `Op.kernel` itself, and so get its own values.
"""

import os
import sys

import torch

from simulated_gpu import device
from simulated_gpu.device import Alias


def install():
    op_type = sys.modules["fastdetr.ops.registry"].Op
    real_call = op_type.__call__

    def call(op, inputs):
        if torch.compiler.is_compiling() or not _takes_reference_values(inputs) or op.choose(inputs).path != "kernel":
            return real_call(op, inputs)
        return ReferenceValues(op).call(inputs)

    op_type.__call__ = call
    if not device.HAS_VALUES:
        op_type.check_kernel = lambda op, card, variant: None


def _takes_reference_values(inputs):
    tensors = device.tensors_in(inputs)
    if not tensors[0].is_cuda or type(tensors[0]) not in (torch.Tensor, torch.nn.Parameter):
        return False
    # Activation checkpointing runs forward passes inside a backward one.
    if not device.HAS_VALUES or device.backward_skips_values():
        return True
    return max(tensor.numel() for tensor in tensors) > int(os.environ["SIMULATED_GPU_INTERPRET"])


class ReferenceValues:
    """One call of an op, forward and backward. It holds no device tensor, so memory is used as without it."""

    def __init__(self, op):
        self.op = op
        self.has_values = True
        self.host_inputs = self.host_outputs = self.host_gradients = None
        self.grad_outputs = {}

    def call(self, inputs):
        trained = [name for name in self.op.gradients if _needs_gradient(getattr(inputs, name))]
        # Aliases of their own, whose gradients come from this op alone.
        inputs = inputs._replace(**{name: torch.ops.aten.alias(getattr(inputs, name)) for name in trained})
        with device.skipping_values():
            result = self.op.kernel(inputs)
        outputs = device.tensors_in(result)
        stream = device.current_stream(outputs[0].device)
        self.has_values = all(map(device.holds_values, device.tensors_in((inputs, outputs))))
        if self.has_values:
            aliases = device.aliased((inputs, outputs), stream)
            device.submit(lambda: self._forward(*aliases, trained), stream)
        else:
            device.zero(outputs, stream)
        if trained:
            self._hook_backward({name: getattr(inputs, name) for name in trained}, outputs)
        return result

    def _forward(self, inputs, outputs, trained):
        inputs = device.mapped(inputs, Alias, lambda alias: device.widened(alias.tensor()))
        if trained:  # the backward pass comes after this memory has been used again
            inputs = device.mapped(inputs, torch.Tensor, torch.clone)
        self.host_inputs = {name: getattr(inputs, name).requires_grad_() for name in trained}
        values = device.tensors_in(self.op.reference(inputs))
        for output, value in zip(outputs, values, strict=True):
            output.tensor().copy_(value.detach())
        self.host_outputs = values if trained else None

    def _hook_backward(self, inputs, outputs):
        boundary = {tensor.grad_fn for tensor in inputs.values()}
        nodes = [output.grad_fn for output in outputs]
        while nodes:
            node = nodes.pop()
            if node is not None and node not in boundary:
                node.metadata[device.SKIPS_VALUES] = True
                nodes += [earlier for earlier, _ in node.next_functions]
        for place, output in enumerate(outputs):
            if output.requires_grad and self.has_values:
                output.register_hook(lambda grad, place=place: self._keep_grad_output(place, grad))
        for name, tensor in inputs.items():
            tensor.register_hook(lambda grad, name=name: self._fill_gradient(name, grad))

    def _keep_grad_output(self, place, grad):
        def step():
            self.grad_outputs[place] = device.widened(alias.tensor()).clone()

        if grad is not None:
            alias = Alias(grad)
            device.submit(step, device.current_stream(grad.device))

    def _fill_gradient(self, name, grad):
        def step():
            if self.grad_outputs:
                self._backward(keeps_graph)
            alias.tensor().copy_(self.host_gradients.pop(name))

        if grad is None:
            return
        alias, stream = Alias(grad), device.current_stream(grad.device)
        keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
        if self.has_values and device.holds_values(grad):
            device.submit(step, stream)
        else:
            device.zero([grad], stream)

    def _backward(self, keeps_graph):
        outputs = [self.host_outputs[place] for place in self.grad_outputs]
        grad_outputs = list(self.grad_outputs.values())
        leaves = list(self.host_inputs.values())
        gradients = torch.autograd.grad(outputs, leaves, grad_outputs, keeps_graph, materialize_grads=True)
        self.host_gradients = dict(zip(self.host_inputs, gradients, strict=True))
        self.grad_outputs = {}
        if not keeps_graph:
            self.host_inputs = self.host_outputs = None


def _needs_gradient(tensor):
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()
