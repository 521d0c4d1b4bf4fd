"""Workloads for transformers' loss step, forward and backward, with and without `fastdetr.patch`."""

import functools

import torch

import fastdetr
from fastdetr.bench.inputs import FAMILIES
from fastdetr.bench.workload import OURS, Case, Workload

MODELS = {"detr": "Detr", "deformable": "DeformableDetr", "rt_detr": "RTDetrV2", "d_fine": "DFine"}


def denoising_meta(targets, device):
    """For 100 denoising queries and their negatives."""
    counts = [len(target["labels"]) for target in targets]
    groups = max(1, 100 // max(counts))
    first_queries = 2 * max(counts) * torch.arange(groups)[:, None]
    positives = [(first_queries + torch.arange(count)).flatten().to(device) for count in counts]
    return {"dn_positive_idx": positives, "dn_num_group": groups, "dn_num_split": [2 * max(counts) * groups, 300]}


def patched_loss_function(name, config):
    """From a model without weights."""
    import transformers

    with torch.device("meta"):
        model = getattr(transformers, f"{MODELS[name]}ForObjectDetection")(config)
    return fastdetr.patch(model, only="loss").loss_function


def case(inputs, name, batch, device):
    import transformers
    from transformers.loss.loss_utils import LOSS_MAPPING

    logits, boxes, targets = inputs.problem(FAMILIES["detr" if name == "detr" else "deformable"], batch, "trained")
    labels = [{"class_labels": target["labels"].to(device), "boxes": target["boxes"].to(device)} for target in targets]
    config = getattr(transformers, f"{MODELS[name]}Config")(num_labels=91, auxiliary_loss=True)
    theirs = LOSS_MAPPING.get(f"{MODELS[name]}ForObjectDetection", LOSS_MAPPING["ForObjectDetection"])
    given = {"logits": logits[-1], "pred_boxes": boxes[-1], "outputs_class": logits, "outputs_coord": boxes}
    fixed = {"labels": labels, "device": device, "config": config}
    if name in ("rt_detr", "d_fine"):
        meta = fixed["denoising_meta_values"] = denoising_meta(targets, device)
        denoising = meta["dn_num_split"][0]
        given = {"enc_topk_logits": logits[0], "enc_topk_bboxes": boxes[0]}
        logits, boxes = (torch.cat([part[:, :, :denoising], part], 2).transpose(0, 1) for part in (logits, boxes))
        given |= {"logits": logits[:, -1], "pred_boxes": boxes[:, -1], "outputs_class": logits, "outputs_coord": boxes}
    if name == "d_fine":
        given["predicted_corners"] = torch.randn(*boxes.shape[:3], 132, generator=torch.Generator().manual_seed(0))
        fixed["initial_reference_points"] = boxes[:, :1].expand_as(boxes).contiguous().to(device)
    leaves = {key: value.contiguous().to(device).requires_grad_() for key, value in given.items()}

    def step(function):
        loss = function(**leaves, **fixed)[0]
        return loss, *torch.autograd.grad(loss, list(leaves.values()))

    ours = functools.partial(step, patched_loss_function(name, config))
    plain = functools.partial(step, theirs)
    return Case(
        {OURS: lambda: ours, "transformers": lambda: plain},
        lambda: torch.testing.assert_close(ours(), plain(), rtol=1e-3, atol=1e-5),
    )


def workloads(inputs):
    for name in MODELS:
        for batch in (2, 8, 32):
            yield Workload(
                "patched_loss", f"{name} batch {batch}", functools.partial(case, inputs, name, batch), (), batch == 2
            )
