"""A batch's loss, eagerly or as one CUDA graph over forward, criterion and backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.models.detector import Detector
from fastdetr.nn.transformer import Transformer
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
        if device.type != "cuda" or not self.model.replayable_in_training:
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
        transformers = [part for part in eager.modules() if isinstance(part, Transformer)]
        cast = {parameter for transformer in transformers for parameter in transformer.autocast_parameters()}
        self.cast_names = [name for name in self.trained if self.trained[name] in cast and eager.dtype != torch.float32]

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
        weights = self._weights()
        loss, logged = torch.func.functional_call(self.eager, weights, (Batch.from_tensors(*tensors), num_boxes))
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
        places = self.gradients.split([gradient.numel() for gradient in gradients])
        _copy_all(places, [gradient.reshape(-1) for gradient in gradients])
        return [loss.detach(), logged]

    def _weights(self) -> dict[str, Tensor]:
        """Stand-ins for the parameters, whose own autograd nodes belong to another stream and carry DDP's hooks.

        Those that autocast would cast one by one are cast together here. The others share the parameters' memory.
        """
        weights = {name: parameter.detach() for name, parameter in self.trained.items()}
        cast = {name: torch.empty_like(weights[name], dtype=self.eager.dtype) for name in self.cast_names}
        _copy_all(list(cast.values()), [weights[name] for name in cast])
        return {name: weight.requires_grad_() for name, weight in (weights | cast).items()}


def _copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies and casts in a few launches. torch merges copies only if their sources have one dtype."""
    for dtype in dict.fromkeys(source.dtype for source in sources):
        places = [place for place, source in enumerate(sources) if source.dtype == dtype]
        torch._foreach_copy_([targets[place] for place in places], [sources[place] for place in places])
