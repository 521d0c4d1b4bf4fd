"""Workloads for transformers' loss step, forward and backward, with and without `fastdetr.patch`."""

import functools

import torch

from fastdetr.bench.inputs import FAMILIES
from fastdetr.bench.measure import OURS, Case, Workload
from fastdetr.integrations.transformers_losses import FusedLoss

MODELS = {"detr": "Detr", "deformable": "DeformableDetr", "rt_detr": "RTDetr"}


def case(inputs, name, batch, device):
    import transformers
    from transformers.loss.loss_utils import LOSS_MAPPING

    logits, boxes, targets = inputs.problem(FAMILIES["detr" if name == "detr" else "deformable"], batch, "trained")
    labels = [{"class_labels": target["labels"].to(device), "boxes": target["boxes"].to(device)} for target in targets]
    config = getattr(transformers, f"{MODELS[name]}Config")(num_labels=91, auxiliary_loss=True)
    theirs = LOSS_MAPPING.get(f"{MODELS[name]}ForObjectDetection", LOSS_MAPPING["ForObjectDetection"])
    extras = {}
    if name == "rt_detr":  # with the encoder's output and 100 denoising queries and their negatives
        most = max(len(target["labels"]) for target in targets)
        groups = max(1, 100 // most)
        positive = [
            (2 * most * torch.arange(groups)[:, None] + torch.arange(len(t["labels"]))).flatten().to(device)
            for t in targets
        ]
        meta = {"dn_positive_idx": positive, "dn_num_group": groups, "dn_num_split": [2 * most * groups, 300]}
        extras = {
            "enc_topk_logits": logits[0].to(device),
            "enc_topk_bboxes": boxes[0].to(device),
            "denoising_meta_values": meta,
        }
        logits, boxes = (torch.cat([part[:, :, : 2 * most * groups], part], 2) for part in (logits, boxes))
    leaves = logits.to(device).requires_grad_(), boxes.to(device).requires_grad_()

    def step(function):
        stacked = [leaf.transpose(0, 1) for leaf in leaves] if extras else leaves
        loss = function(leaves[0][-1], labels, device, leaves[1][-1], config, *stacked, **extras)[0]
        return loss, *torch.autograd.grad(loss, leaves)

    ours, plain = functools.partial(step, FusedLoss(theirs)), functools.partial(step, theirs)
    return Case(
        {OURS: lambda: ours, "transformers": lambda: plain},
        lambda: torch.testing.assert_close(ours()[0], plain()[0], rtol=1e-4, atol=0),
    )


def workloads(inputs):
    for name in MODELS:
        for batch in (2, 8, 32):
            yield Workload(
                "patched_loss", f"{name} batch {batch}", functools.partial(case, inputs, name, batch), (), batch == 2
            )
