"""Trains DETR-R50 for an epoch of blank images with COCO's usual sizes, and prints a JSON report of its memory.

SIMULATED_GPU_VALUES=0 SIMULATED_GPU_GIB=23 tests/simulated_gpu/run tests/gpu/epoch_memory.py --batch_size 32
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

import simulated_gpu
import torch
import tyro

from fastdetr import TrainConfig, Trainer

# A tenth of their real size, which augmentation's sizes do not depend on.
PHOTO_SIZES = [(48, 64), (43, 64), (64, 48), (48, 64), (43, 64), (64, 43), (37, 50), (61, 61), (36, 64)]


class Photos:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = torch.zeros(3, *PHOTO_SIZES[index % len(PHOTO_SIZES)], dtype=torch.uint8)
        return image, {"labels": torch.tensor([0]), "boxes": torch.tensor([[5.0, 5, 30, 30]])}


def blank(pixels, plan):
    """Stands for resizing, which would take most of the time."""
    return pixels.new_zeros(*plan.size, 3).permute(2, 0, 1)


def main(batch_size: int, steps: int = 70, cuda_graphs: bool = True, validation_images: int = 16) -> None:
    with tempfile.TemporaryDirectory() as folder, mock.patch("fastdetr.data.loader.apply_to_pixels", blank):
        config = TrainConfig(
            output_dir=Path(folder),
            backbone_weights="none",
            epochs=1,
            batch_size=batch_size,
            cuda_graphs=cuda_graphs,
            num_workers=0,
        )
        trainer = Trainer(config, train_data=Photos(batch_size * steps), val_data=Photos(validation_images))
        finished = True
        with simulated_gpu.count() as counts:
            try:
                trainer.fit()
            except torch.OutOfMemoryError:
                finished = False
    report = {"finished": finished, "captures": counts.captures, "replays": counts.replays}
    report["peak_reserved_gib"] = round(counts.peak_reserved / 2**30, 2)
    report["peak_allocated_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 2)
    print(json.dumps(report))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
