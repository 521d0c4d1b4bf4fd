"""Exports a model, and runs it with ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnxruntime

import fastdetr

fastdetr.models.build(fastdetr.ModelConfig(backbone="resnet18", enc_layers=1, dec_layers=1)).save_pretrained(
    "small-detr"
)
export = ["export", "--weights", "small-detr", "--format", "onnx", "--output", "small-detr.onnx"]
subprocess.run([sys.executable, "-m", "fastdetr", *export], check=True)

images = np.zeros((1, 3, 200, 300), np.float32)  # resized, then normalised by the config's mean and std
mask = np.zeros((1, 200, 300), bool)  # True on padding
logits, boxes = onnxruntime.InferenceSession("small-detr.onnx").run(None, {"images": images, "mask": mask})
print(logits.shape, boxes.shape)
