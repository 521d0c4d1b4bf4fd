"""Small problems for the point-sampled mask losses, and transformers' criteria as their oracles."""

import torch
from helpers import DEVICE, random_targets

CLASSES, POINTS = 4, 80


def mask_targets(counts, *, dtype=torch.bool, size=(21, 26), device=DEVICE):
    targets = random_targets(counts, CLASSES, device)
    for target, count in zip(targets, counts, strict=True):
        target["masks"] = (torch.rand(count, *size) < torch.rand(count, 1, 1)).to(device, dtype)
    return targets


def predictions(layers, images, queries, *, classes=CLASSES + 1, dtype=torch.float32, device=DEVICE):
    """Logits and masks, with the layers first."""
    shapes = [(layers, images, queries, classes), (layers, images, queries, 9, 7)]
    return [(3 * torch.randn(shape)).to(device, dtype).requires_grad_() for shape in shapes]


def transformers_criterion(model="mask2former", name="Mask2Former", device=DEVICE):
    import transformers

    config = getattr(transformers, f"{name}Config")(num_labels=CLASSES, train_num_points=POINTS)
    module = __import__(f"transformers.models.{model}.modeling_{model}", fromlist=["*"])
    return getattr(module, f"{name}Loss")(config, {}).to(device)


def call_transformers(criterion, logits, masks, targets):
    """The first layer is the model's last."""
    earlier = [{"class_queries_logits": a, "masks_queries_logits": b} for a, b in zip(logits, masks, strict=True)]
    labels = [target["labels"] for target in targets]
    return criterion(masks[0], logits[0], [target["masks"].float() for target in targets], labels, earlier[1:])


def seeded_results(losses_of, leaves):
    """The losses by name, the gradients of a sum that weights each differently, and the next random number."""
    torch.manual_seed(5)
    losses = losses_of()
    weights = {
        name: 1 + (3 * ("dice" in name) + 7 * ("mask" in name) + ord(name[-1]) * name[-1].isdigit()) % 5
        for name in losses
    }
    gradients = torch.autograd.grad(sum(losses[name] * weights[name] for name in losses), leaves)
    return losses, gradients, torch.rand(1, device=leaves[0].device)
