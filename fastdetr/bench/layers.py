"""Workloads for attention, the fused epilogues and RetinaNet's loss, each forward and backward."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.models import detection

from fastdetr import models, ops
from fastdetr.bench.inputs import Inputs, random_coords
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.config import ModelConfig
from fastdetr.structures.boxes import corners

DROPOUT = 0.1


def _half(device: torch.device) -> torch.dtype:
    return (
        torch.bfloat16
        if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
        else torch.float32
    )


def _with_and_without_dropout(
    ours: Callable[[float], Tensor], baseline: Callable[[float], Tensor], leaves: Sequence[Tensor]
) -> Case:
    grad = torch.randn_like(ours(0))

    def step(function: Callable[[float], Tensor], dropout_p: float = DROPOUT) -> tuple[Tensor, ...]:
        out = function(dropout_p)
        return out, *torch.autograd.grad(out, leaves, grad)

    def check() -> None:
        for mine, theirs in zip(step(ours, 0), step(baseline, 0), strict=True):
            share = 1e-4 if leaves[0].dtype == torch.float32 else 3e-2
            torch.testing.assert_close(mine, theirs, rtol=0, atol=share * theirs.abs().max().item())

    providers: dict[str, Any] = {
        OURS: lambda: functools.partial(step, ours),
        "torch": lambda: functools.partial(step, baseline),
    }
    return Case(providers, check, {"leaves": leaves, "grad": grad})


def _attention(inputs: Inputs, batch: int, stride: int, queries: int | None, device: torch.device) -> Case:
    """Over the tokens of a batch of augmented images, the real ones first as the model has them."""
    grids = torch.tensor(inputs.training_sizes(batch, ModelConfig())).add(stride - 1) // stride
    keys = int(grids.amax(0).prod())
    padding = (torch.arange(keys) >= grids.prod(1, keepdim=True)).to(device)
    lengths = queries or keys, keys, keys
    q, k, v = leaves = [
        torch.randn(n, batch, 8, 32, device=device, dtype=_half(device)).permute(1, 2, 0, 3).requires_grad_()
        for n in lengths
    ]
    own_padding, visible = None if queries else padding, ~padding[:, None, None]

    def sdpa(dropout_p: float) -> Tensor:
        out = F.scaled_dot_product_attention(q, k, v, visible, dropout_p)
        # Only for the check: PyTorch computes the padded queries too.
        return out if dropout_p or queries else out * visible.mT

    case = _with_and_without_dropout(
        lambda p: ops.attention(q, k, v, key_padding_mask=padding, query_padding_mask=own_padding, dropout_p=p),
        sdpa,
        leaves,
    )
    case.inputs |= {"padding": padding, "query_padding": own_padding}
    return case


def _add_layer_norm(tokens: int, device: torch.device) -> Case:
    branch = torch.randn(tokens, 256, device=device, dtype=_half(device), requires_grad=True)
    residual, weight, bias = (
        torch.randn(shape, device=device, requires_grad=True) for shape in ((tokens, 256), (256,), (256,))
    )
    leaves = branch, residual, weight, bias
    return _with_and_without_dropout(
        lambda p: ops.add_layer_norm(*leaves, dropout_p=p),
        lambda p: F.layer_norm(residual + F.dropout(branch, p), (256,), weight, bias),
        leaves,
    )


def _bias_relu(tokens: int, device: torch.device) -> Case:
    values = torch.randn(tokens, 2048, device=device, dtype=_half(device), requires_grad=True)
    return _with_and_without_dropout(
        lambda p: ops.bias_relu(values, dropout_p=p), lambda p: F.dropout(values.relu(), p), [values]
    )


def _retinanet_loss(targets_per_image: int, device: torch.device, anchor_count: int = 200_000, images: int = 2) -> Case:
    def pixel_boxes(count: int) -> Tensor:
        return (torch.cat(corners(random_coords(count).T)).T * 1000).contiguous().to(device)

    model: Any = models.build(ModelConfig(architecture="retinanet", backbone="resnet18", num_classes=90))
    anchors = [pixel_boxes(anchor_count)] * images
    targets = [
        {"boxes": pixel_boxes(targets_per_image), "labels": torch.randint(1, 91, (targets_per_image,), device=device)}
        for _ in anchors
    ]
    outputs = {
        name: torch.randn(images, anchor_count, n, device=device).sub_(3).requires_grad_()
        for name, n in (("cls_logits", 91), ("bbox_regression", 4))
    }

    def step(compute_loss: Callable[..., Any]) -> tuple[Tensor, ...]:
        loss = torch.stack(list(compute_loss(model, targets, outputs, anchors).values()))
        return loss, *torch.autograd.grad(loss.sum(), list(outputs.values()))

    ours, theirs = (functools.partial(step, kind.compute_loss) for kind in (type(model), detection.RetinaNet))
    return Case(
        {OURS: lambda: ours, "torchvision": lambda: theirs},
        lambda: torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-7),
    )


def workloads(inputs: Inputs) -> Iterator[Workload]:
    shapes = {
        "self": (32, None),
        "100 queries": (32, 100),
        "self DC5": (16, None),
        "100 queries DC5": (16, 100),
        "1000 queries DC5": (16, 1000),
    }
    for batch in (2, 16):
        for name, (stride, queries) in shapes.items():
            make = functools.partial(_attention, inputs, batch, stride, queries)
            yield Workload(
                "attention",
                f"{name} batch {batch}",
                make,
                ("attention",),
                batch == 2 and stride == 32,
                gpu_only=batch > 2,
            )
    for op, function in (("add_layer_norm", _add_layer_norm), ("bias_relu", _bias_relu)):
        for tokens in (1700, 17000):
            yield Workload(op, f"{tokens} tokens", functools.partial(function, tokens), (op,), tokens == 1700)
    anchor_ops = "match_anchors", "focal_loss"
    yield Workload(
        "retinanet_loss",
        "20000 anchors 7 targets",
        functools.partial(_retinanet_loss, 7, anchor_count=20_000),
        anchor_ops,
        True,
    )
    for targets in (7, 500):
        yield Workload(
            "retinanet_loss",
            f"200000 anchors {targets} targets",
            functools.partial(_retinanet_loss, targets),
            anchor_ops,
        )
