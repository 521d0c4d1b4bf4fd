"""A training step as the original main.py takes it, with `from fastdetr import build_model`."""

from argparse import Namespace

import torch

from fastdetr import build_model

# Flags that are left out take the original's defaults.
args = Namespace(backbone="resnet18", backbone_weights="none", enc_layers=1, dec_layers=2, device="cpu")
model, criterion, postprocessors = build_model(args)

outputs = model([torch.randn(3, 96, 128), torch.randn(3, 128, 64)])
targets = [{"labels": torch.tensor([17]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}] * 2
criterion.total(criterion(outputs, targets)).backward()
print(postprocessors["bbox"](outputs, torch.tensor([[96, 128], [128, 64]]))[0]["boxes"][0])
