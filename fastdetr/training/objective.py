"""A batch's loss, eagerly or as one CUDA graph over forward, criterion and backward."""

from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.models.detector import Detector
from fastdetr.runtime.devices import autocast
from fastdetr.runtime.graphs import Graphed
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


class _Precomputed(torch.autograd.Function):
    """Hands gradients that a graph has already computed to the parameters, when backward is called."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: Tensor, *parameters: Tensor) -> Tensor:
        ctx.gradients, ctx.shapes = gradients, [parameter.shape for parameter in parameters]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        parts = (ctx.gradients * grad_loss).split([shape.numel() for shape in ctx.shapes])
        return None, None, *(part.view(shape) for part, shape in zip(parts, ctx.shapes, strict=True))


class GraphedObjective(nn.Module):
    """An Objective whose loss is an ordinary autograd node, so accumulation and DDP work as usual.
    No collective runs inside a graph, so ranks may warm up and capture at different steps."""

    def __init__(self, eager: Objective, recorder: Any) -> None:
        super().__init__()
        self.eager = eager
        self.trained = {name: parameter for name, parameter in eager.named_parameters() if parameter.requires_grad}
        first = next(iter(self.trained.values()))
        self.gradients = first.new_zeros(sum(parameter.numel() for parameter in self.trained.values()))
        self.graphed = Graphed(self._loss_and_gradients, recorder)

    def forward(self, batch: Batch, num_boxes: Tensor) -> tuple[Tensor, Tensor]:
        loss, logged, gradients = self.graphed(num_boxes, *batch.tensors())
        return _Precomputed.apply(loss, gradients, *self.trained.values()), logged

    def _loss_and_gradients(self, num_boxes: Tensor, *tensors: Tensor) -> list[Tensor]:
        # Aliases of the live weights. The parameters' own autograd nodes belong to another stream, and carry
        # DDP's hooks.
        aliases = {name: parameter.detach().requires_grad_() for name, parameter in self.trained.items()}
        loss, logged = torch.func.functional_call(self.eager, aliases, (Batch.from_tensors(*tensors), num_boxes))
        gradients = torch.autograd.grad(loss, list(aliases.values()))
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self.gradients)
        return [loss.detach(), logged, self.gradients]
