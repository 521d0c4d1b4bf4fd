"""Patches a model and criterion written like the original DETR repository's."""

import torch

import fastdetr
from fastdetr.bench.plain_detr import PlainDETR  # these stand in for your own
from fastdetr.bench.plain_loss import HungarianMatcher, SetCriterion

model = PlainDETR(fastdetr.ModelConfig(backbone="resnet18", enc_layers=1, dec_layers=2, aux_loss=True))
criterion = SetCriterion(
    91, HungarianMatcher(), {"loss_ce": 1, "loss_bbox": 5, "loss_giou": 2}, 0.1, ["labels", "boxes"]
)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

fastdetr.patch(model)
fastdetr.patch(criterion)

targets = [{"labels": torch.tensor([17]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}]
losses = criterion(model(fastdetr.NestedTensor.from_list([torch.randn(3, 96, 128)])), targets)
sum(losses[name] * weight for name, weight in criterion.weight_dict.items()).backward()
optimizer.step()
print(*model.patch_report, *criterion.patch_report, sep="\n")
