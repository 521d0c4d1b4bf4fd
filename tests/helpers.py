import torch

import fastdetr
from fastdetr.config import ModelConfig

# Where the kernels run: on a GPU, or in Triton's interpreter, whose bf16 is wrong.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KERNEL_DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE.type == "cuda" else [])]
TINY = dict(
    backbone="resnet18", enc_layers=1, dec_layers=2, hidden_dim=32, nheads=2, dim_feedforward=64, num_queries=10
)


def tiny_model(**settings):
    model = fastdetr.models.build(ModelConfig(**{**TINY, "num_classes": 3, "aux_loss": True, **settings}))
    for name, buffer in model.named_buffers():  # or folding would have nothing to fold
        if name.endswith(("running_mean", "bias")):
            buffer.normal_(0, 0.1)
        elif buffer.is_floating_point():
            buffer.uniform_(0.5, 1)
    return model


def random_boxes(*shape, device=DEVICE):
    return torch.cat([torch.rand(*shape, 2) * 0.6 + 0.2, torch.rand(*shape, 2) * 0.35 + 0.03], -1).to(device)


def random_targets(counts, classes, device=DEVICE, key="boxes"):
    return [{"labels": torch.randint(classes, (n,)).to(device), key: random_boxes(n, device=device)} for n in counts]


def as_outputs(logits, coords, key="pred_boxes"):
    *earlier, last = [{"pred_logits": a, key: b} for a, b in zip(logits, coords, strict=True)]
    return {**last, "aux_outputs": earlier}


def detr_criterion(classes, layers, kind=fastdetr.SetCriterion, matcher=None, **options):
    weights = {"loss_ce": 1, "loss_bbox": 5, "loss_giou": 2}
    weights |= {f"{name}_{layer}": weight for name, weight in weights.items() for layer in range(layers - 1)}
    matcher = matcher or fastdetr.HungarianMatcher(1, 5, 2)
    return kind(classes, matcher, weights, 0.1, ["labels", "boxes", "cardinality"], **options).to(DEVICE)


def with_gradients(function, inputs, grad_output=None):
    """The function's result, then its gradient by each input, for a fixed random output gradient."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    out = function(*inputs)
    if grad_output is None:
        grad_output = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).half()
    return [out, *torch.autograd.grad(out, inputs, grad_output.to(out))]


def assert_all_close(actual, expected, **tolerances):
    for ours, theirs in zip(actual, expected, strict=True):
        torch.testing.assert_close(ours, theirs, check_dtype=False, check_device=False, **tolerances)
