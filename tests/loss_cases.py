"""Arguments for transformers' detection loss functions, as its models would pass them."""

import torch
import transformers
from helpers import DEVICE, random_boxes, random_targets
from transformers.loss.loss_utils import LOSS_MAPPING

import fastdetr

CLASSES = 5
LAYERS = 3
REAL_TIME = ("RTDetrV2", "DFine", "Deimv2")
FAMILIES = ("Detr", "DeformableDetr", "LwDetr", *REAL_TIME)


def loss_function(family):
    return LOSS_MAPPING.get(f"{family}ForObjectDetection", LOSS_MAPPING["ForObjectDetection"])


def config_of(family, **settings):
    groups = {"group_detr": 2} if family == "LwDetr" else {}
    kind = getattr(transformers, f"{family}Config")
    return kind(num_labels=CLASSES, auxiliary_loss=True, decoder_layers=LAYERS, **groups, **settings)


class HeadlessForObjectDetection(torch.nn.Module):
    """Has just what `patch` needs to find a family's loss."""

    loss_function = transformers.PreTrainedModel.loss_function

    def __init__(self, family, config):
        super().__init__()
        self.config = config
        self.loss_type = "ForObjectDetection" if family == "Detr" else f"{family}ForObjectDetection"


def patched_loss(family, config):
    """The patched function, and what the report says of it."""
    model = fastdetr.patch(HeadlessForObjectDetection(family, config))
    return model.loss_function, model.patch_report[0]


def loss_arguments(family, config, counts, queries=12, dtype=torch.float32):
    """The keyword arguments, and the tensors among their sources that take gradients."""
    images = len(counts)
    labels = [{"class_labels": own["labels"], "boxes": own["boxes"]} for own in random_targets(counts, CLASSES)]
    groups = 2
    denoising = 2 * groups * max(counts) if family in REAL_TIME else 0
    shape = LAYERS + 1, images, denoising + queries
    logits = torch.randn(*shape, CLASSES + (family == "Detr")).to(DEVICE, dtype).requires_grad_()
    boxes = random_boxes(*shape).requires_grad_()
    corners = (3 * torch.randn(*shape, 4 * 33)).to(DEVICE, dtype).requires_grad_()
    arguments = dict(logits=logits[-1], pred_boxes=boxes[-1], labels=labels, device=DEVICE, config=config)
    if family not in REAL_TIME:
        arguments |= dict(outputs_class=logits[1:], outputs_coord=boxes[1:])
        return arguments | dict(enc_outputs_class=logits[0], enc_outputs_coord=boxes[0]), [logits, boxes]

    first_queries = 2 * max(counts) * torch.arange(groups)[:, None]
    positives = [(first_queries + torch.arange(count)).flatten().to(DEVICE) for count in counts]
    meta = {"dn_positive_idx": positives, "dn_num_group": groups, "dn_num_split": [denoising, queries]}
    # Small reference boxes put some true edges beyond the outermost bins.
    references = random_boxes(images, 1, denoising + queries).expand(-1, LAYERS, -1, -1)
    arguments |= dict(
        outputs_class=logits[1:].transpose(0, 1),
        outputs_coord=boxes[1:].transpose(0, 1),
        enc_topk_logits=logits[0, :, denoising:],
        enc_topk_bboxes=boxes[0, :, denoising:],
        denoising_meta_values=meta if denoising else None,
        predicted_corners=corners[1:].transpose(0, 1),
        initial_reference_points=references,
    )
    return arguments, [logits, boxes, corners]


def losses_and_gradients(function, arguments, leaves):
    total, losses, _ = function(**arguments)
    return losses, torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
