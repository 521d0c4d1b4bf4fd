"""A batch's loss, eagerly or as one CUDA graph over forward, criterion and backward."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.models.detector import Detector
from fastdetr.ops.registry import OPS
from fastdetr.runtime.devices import autocast
from fastdetr.runtime.graphs import Graphs, with_memory_of_graphs
from fastdetr.structures.batch import Batch


class Objective(nn.Module):
    """Gives the loss, and all values to log as one detached vector in the order of `names`."""

    def __init__(self, model: Detector, criterion: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.criterion, self.dtype = model, criterion, dtype
        self.names: list[str] = []

    def forward(self, batch: Batch, num_boxes: Tensor) -> tuple[Tensor, Tensor]:
        with autocast(batch.pixels.device, self.dtype):
            losses = self.model.losses(batch, self.criterion, num_boxes)
        self.names = list(losses)
        return losses["loss"], torch.stack([value.detach().float() for value in losses.values()])

    def can_be_captured(self, device: torch.device) -> bool:
        """Whether a CUDA graph can hold the forward pass, the criterion and the backward pass on this device."""
        if device.type != "cuda" or not self.model.replayable:
            return False
        if self.dtype == torch.float16:  # its loss must be scaled before the backward pass
            return False
        return OPS["linear_assignment"].has_kernel(device)  # any other solver waits for the device


class _Precomputed(torch.autograd.Function):
    """Hands gradients that a graph has already computed to the parameters, when backward is called."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(gradients)
        ctx.shapes = [parameter.shape for parameter in parameters]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        parts = (gradients * grad_loss).split([shape.numel() for shape in ctx.shapes])
        return None, None, *(part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True))


class GraphedObjective(nn.Module):
    """An Objective that replays CUDA graphs. Call `backward` on each loss before asking for the next.

    The loss is an ordinary autograd node, so accumulation and DDP work as usual. No collective runs inside a graph,
    so ranks may capture, or give up their graphs, at different steps.
    """

    def __init__(self, eager: Objective) -> None:
        super().__init__()
        self.eager = eager
        self.trained = {name: parameter for name, parameter in eager.named_parameters() if parameter.requires_grad}
        first = next(iter(self.trained.values()))
        # Every graph writes here, or each would hold a copy of its own.
        self.gradients = first.new_zeros(sum(parameter.numel() for parameter in self.trained.values()))
        self.graphs = Graphs(first.device)

    def forward(self, batch: Batch, num_boxes: Tensor) -> tuple[Tensor, Tensor]:
        return with_memory_of_graphs(lambda: self._loss(batch, num_boxes), self.graphs.device)

    def _loss(self, batch: Batch, num_boxes: Tensor) -> tuple[Tensor, Tensor]:
        if not self.graphs.enabled:
            self.gradients = self.gradients.new_empty(0)
            return self.eager(self.eager.model.without_bucket_padding(batch), num_boxes)
        loss, logged = self.graphs.run(self._loss_and_gradients, num_boxes, *batch.tensors())
        torch.autograd.graph.increment_version(self.gradients)  # autograd does not see a replay write to it
        return _Precomputed.apply(loss, self.gradients, *self.trained.values()), logged

    def _loss_and_gradients(self, num_boxes: Tensor, *tensors: Tensor) -> list[Tensor]:
        # Aliases of the live weights. The parameters' own autograd nodes belong to another stream, and carry
        # DDP's hooks.
        aliases = {name: parameter.detach().requires_grad_() for name, parameter in self.trained.items()}
        loss, logged = torch.func.functional_call(self.eager, aliases, (Batch.from_tensors(*tensors), num_boxes))
        gradients = torch.autograd.grad(loss, list(aliases.values()))
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.gradients)
        return [loss.detach(), logged]
