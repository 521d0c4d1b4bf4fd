"""Workloads for whole transformers models, with and without `fastdetr.patch`. A new model is a new entry of ROWS."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import fastdetr
from fastdetr.bench.inputs import FAMILIES
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.runtime.devices import autocast, pick_dtype


def detection(model, pixels, targets):
    """A detector's loss if there are targets, and else its boxes."""
    if targets is None:
        return model(pixels).pred_boxes
    labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in targets]
    return model(pixels, labels=labels).loss


@functools.lru_cache(maxsize=1)
def swin_features(pixels):
    """Random maps of the four shapes that Swin-T gives for these images."""
    batch, _, height, width = pixels.shape
    shapes = [(batch, 96 * scale, height // (4 * scale), width // (4 * scale)) for scale in (1, 2, 4, 8)]
    return [torch.randn(shape, device=pixels.device, requires_grad=True) for shape in shapes]


def pixel_decoder(model, pixels, targets):
    """A stand-in loss on all the outputs of Mask2Former's pixel decoder."""
    outputs = model(swin_features(pixels))
    return sum((output - 0.5).square().mean() for output in (outputs.mask_features, *outputs.multi_scale_features))


def segmentation(model, pixels, targets):
    """Mask2Former's loss, with each target's box as its mask."""
    centres = [(torch.arange(side, device=pixels.device) + 0.5) / side for side in pixels.shape[2:]]
    masks = []
    for target in targets:
        x, y, width, height = target["boxes"].T[:, :, None]
        in_rows = (centres[0] - y).abs() < height / 2
        in_columns = (centres[1] - x).abs() < width / 2
        masks.append((in_rows[:, :, None] & in_columns[:, None, :]).float())
    return model(pixels, mask_labels=masks, class_labels=[target["labels"] for target in targets]).loss


class Row(NamedTuple):
    name: str
    model: str  # a class of transformers, built from its default config with `settings`
    size: tuple[int, int]
    settings: dict
    modes: tuple[str, ...] = ("training", "inference")
    call: Callable = detection
    part: str = ""  # the submodule to time, if not the whole model
    selects_queries: bool = False  # whether it takes its queries from the pixels that score highest


ROWS = [
    Row("Deformable DETR", "DeformableDetrForObjectDetection", (800, 1066), {"num_labels": 91, "auxiliary_loss": True}),
    Row("RT-DETRv2", "RTDetrV2ForObjectDetection", (640, 640), {"num_labels": 91}, selects_queries=True),
    Row("D-FINE", "DFineForObjectDetection", (640, 640), {"num_labels": 91}, selects_queries=True),
    Row(
        "Mask2Former",
        "Mask2FormerForUniversalSegmentation",
        (384, 384),
        {"num_labels": 91},
        modes=("training",),
        call=segmentation,
    ),
    Row(
        "Mask2Former pixel decoder",
        "Mask2FormerModel",
        (1024, 1024),
        {},
        modes=("forward and backward",),
        call=pixel_decoder,
        part="pixel_level_module.decoder",
    ),
]


@torch.no_grad()
def give_norms_statistics(model):
    """Fits each BatchNorm to its input, as training would.

    As initialised, the features fade to nothing, so that all pixels tie for the queries. The positive bias keeps most
    activations linear, without which a random network this deep magnifies one rounding step to several percent.
    """

    def fit(norm, inputs):
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        norm.running_var.copy_(variance)
        norm.running_mean.copy_(mean)
        norm.weight.fill_(0.5)
        norm.bias.fill_(1)

    hooks = [norm.register_forward_pre_hook(fit) for norm in model.modules() if hasattr(norm, "running_var")]
    model.eval()(torch.randn(1, 3, 320, 320))
    for hook in hooks:
        hook.remove()


def build(row, device, *, patched, dropout=True):
    """The same seeded weights on every call."""
    import transformers

    transformers.logging.set_verbosity_error()
    kind = getattr(transformers, row.model)
    config = kind.config_class(**row.settings)
    if not dropout:
        config.update({name: 0.0 for name in config.to_dict() if name.endswith("dropout")})
    torch.manual_seed(0)
    model = kind(config).get_submodule(row.part)
    for name, parameter in model.named_parameters():
        # As initialised, every query samples alike, and on pixel centres, where the gradient jumps.
        if name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            torch.nn.init.normal_(parameter, std=0.05)
    if row.selects_queries:
        give_norms_statistics(model)
    model.to(device)
    return fastdetr.patch(model) if patched else model


def mend_batch_norm_gradients(model):
    """PyTorch's CPU batch norm misreads the gradient of a single image that comes back through `flatten(2)` and a
    transposition, unless its input is channels-last. So the unpatched model needs this to be an oracle."""

    def make_gradient_contiguous(norm, inputs, output):
        if output.requires_grad:
            output.register_hook(torch.Tensor.contiguous)

    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.register_forward_hook(make_gradient_contiguous)


def case(inputs, row, mode, batch, device):
    trains = mode != "inference"
    dtype = pick_dtype("auto", device, training=trains)
    pixels = torch.randn(batch, 3, *row.size, device=device)
    targets = [
        {name: tensor.to(device) for name, tensor in target.items()}
        for target in inputs.targets(FAMILIES["deformable"], batch)
    ]

    def forward_and_backward(model, dtype):
        with autocast(device, dtype), torch.inference_mode(not trains):
            result = row.call(model.train(trains), pixels, targets if trains else None)
        if trains:
            result.backward()
        return result.detach()

    def provider(patched):
        model = build(row, device, patched=patched)
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.AdamW(parameters, 1e-5, fused=True)

        def step():
            forward_and_backward(model, dtype)
            if mode == "training":
                torch.nn.utils.clip_grad_norm_(parameters, 0.1, foreach=True)
                optimizer.step()
            optimizer.zero_grad()

        return step

    def results(patched):
        """In fp32 and without dropout, since the two draw different masks."""
        model = build(row, device, patched=patched, dropout=False)
        if not patched and batch == 1:
            mend_batch_norm_gradients(model)
        result = forward_and_backward(model, torch.float32)
        if row.selects_queries and not trains:
            result = result.sort(1).values  # queries whose scores nearly tie may swap places
        gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
        return [result, torch.cat(gradients)] if trains else [result]

    def check():
        for ours, theirs in zip(results(patched=True), results(patched=False), strict=True):
            error = float((ours - theirs).norm() / theirs.norm())
            assert error < 1e-2, f"the patched model is off by {error:.2%}"

    providers = {OURS: functools.partial(provider, True), "transformers": functools.partial(provider, False)}
    return Case(providers, check, is_one_op=False)


def workloads(inputs):
    for row in ROWS:
        for mode in row.modes:
            for batch in (1, 4):
                name = f"{row.name} {mode} {row.size[0]}x{row.size[1]} batch {batch}"
                make = functools.partial(case, inputs, row, mode, batch)
                yield Workload("patched_model", name, make, ("deformable_attention",), gpu_only=batch > 1)
