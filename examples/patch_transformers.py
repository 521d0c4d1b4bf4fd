"""Patches a transformers model, and trains it with transformers.Trainer as before."""

import torch
import transformers

import fastdetr

# A small random model. Yours would come from DetrForObjectDetection.from_pretrained(...).
config = transformers.DetrConfig(
    backbone="resnet18", encoder_layers=1, decoder_layers=2, num_labels=3, auxiliary_loss=True
)
model = fastdetr.patch(transformers.DetrForObjectDetection(config))

label = {"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.3]])}
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments(
        "patched-detr", max_steps=2, remove_unused_columns=False, save_strategy="no", report_to=[]
    ),
    data_collator=lambda images: {"pixel_values": torch.stack(images), "labels": [label] * len(images)},
    train_dataset=list(torch.randn(8, 3, 64, 64)),
)
print("loss", trainer.train().training_loss)
model.save_pretrained("patched-detr")
