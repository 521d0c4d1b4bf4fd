"""Seeded stand-ins for real annotations and predictions. benchmarks/ swaps in the real ones."""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from fastdetr.config import ModelConfig, Size
from fastdetr.data.augmentation import Augmentation

LAYERS = 6
_COMMON_COCO_SIZES = [(480, 640)] * 3 + [(427, 640)] * 3 + [(375, 500), (640, 480), (640, 427), (612, 612)]


class Family(NamedTuple):
    queries: int  # per group
    data: str
    mean_targets: float
    most_targets: int
    logits: int = 91
    class_cost: str = "focal"
    groups: int = 1
    key: str = "boxes"


FAMILIES = {
    "detr": Family(100, "coco", 7, 63, 92, "softmax"),
    "deformable": Family(300, "coco", 7, 63),
    "dino": Family(900, "coco", 7, 63),
    "rfdetr": Family(300, "coco", 7, 63, groups=13),
    "dense": Family(900, "dense", 105, 510, 3),
    "letr": Family(1000, "lines", 119, 627, 2, "softmax", key="lines"),
}


def random_coords(*shape: int, key: str = "boxes") -> Tensor:
    centre, size = 0.1 + 0.8 * torch.rand(*shape, 2), 0.02 + 0.4 * torch.rand(*shape, 2) ** 2
    return torch.cat([centre, size] if key == "boxes" else [centre - size / 4, centre + size / 4], -1)


class Inputs:
    def targets(self, family: Family, batch: int) -> list[dict[str, Tensor]]:
        counts = (
            (torch.empty(batch).exponential_() * family.mean_targets)
            .ceil()
            .clamp(1, family.most_targets)
            .long()
            .tolist()
        )
        return [
            {"labels": torch.randint(family.logits - 1, (n,)), family.key: random_coords(n, key=family.key)}
            for n in counts
        ]

    def problem(self, family: Family, batch: int, state: str) -> tuple[Tensor, Tensor, list[dict[str, Tensor]]]:
        """All layers' logits and coords, and the targets. Queries are "trained" (several near each
        target), "spread" (anywhere), or "collapsed" (near-identical, as at the start of training)."""
        targets = self.targets(family, batch)
        shape = LAYERS, batch, family.queries * family.groups
        logits, coords = torch.randn(*shape, family.logits) - 3, random_coords(*shape, key=family.key)
        if state == "collapsed":
            logits = logits[:, :, :1] + 1e-3 * torch.randn_like(logits)
            coords = 0.5 + 0.03 * torch.randn(*shape[:2], 1, 4) + 1e-3 * torch.randn_like(coords)
        for image, target in enumerate(targets if state == "trained" else ()):
            near = torch.arange(len(target["labels"])).repeat(3 * family.groups)[: shape[2]]
            queries = torch.randperm(shape[2])[: len(near)]
            coords[:, image, queries] = (target[family.key][near] + 0.01 * torch.randn(LAYERS, len(near), 4)).abs()
            logits[:, image, queries, target["labels"][near]] += 5
        return logits, coords, targets

    def photo_sizes(self, count: int) -> list[Size]:
        return random.Random(0).choices(_COMMON_COCO_SIZES, k=count)

    def training_sizes(self, count: int, config: ModelConfig, lines: bool = False) -> list[Size]:
        augmentation, rng = Augmentation.named("full", config, lines), random.Random(0)
        return [augmentation.plan(size, rng).size for size in self.photo_sizes(count)]
