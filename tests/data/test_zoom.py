"""RT-DETR's augmentation."""

import torch

from fastdetr.config import ModelConfig
from fastdetr.data.augmentation import Augmentation
from fastdetr.data.loader import Samples
from fastdetr.data.own_dataset import OwnDataset


def test_boxes_stay_on_their_objects_and_the_last_epochs_only_flip():
    image = torch.zeros(3, 300, 400, dtype=torch.uint8)
    image[:, 60:210, 80:240] = 255
    split = OwnDataset([(image, {"labels": [0], "boxes": [[80, 60, 240, 210]]})], "train", "boxes")
    config = ModelConfig(resize="stretch", target_size=(64, 64))
    samples = Samples(split, torch.tensor([0]), Augmentation.named("zoom", config), zooming_epochs=30)
    widths = []
    for epoch in range(35):
        batch = samples[epoch, [0]]
        grey = batch.pixels[0].float().mean(0)
        rows, columns = (grey > 0.6 * grey.max()).nonzero().T
        seen = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        centre, size = (64 * batch.targets.coords[0, 0]).chunk(2)
        torch.testing.assert_close(torch.cat([centre - size / 2, centre + size / 2]), seen.float(), atol=1.5, rtol=0)
        widths.append(float(size[0]))
    assert min(widths[:30]) < 20 and max(widths[:30]) > 30
    assert all(abs(width - 25.6) < 1e-3 for width in widths[30:])
