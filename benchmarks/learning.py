"""Whether a small model learns a few images: `python benchmarks/learning.py d_fine VOC_FOLDER OUT`.

It trains on the first images of a Pascal VOC folder, scores those same images, and draws its detections on them.
"""

import shutil
from pathlib import Path
from typing import Literal

import tyro
from families import NETWORKS, seeded_detector

from fastdetr.cli import main as command

IMAGES = 4
_NARROW = {
    "d_model": 64,
    "encoder_hidden_dim": 64,
    "decoder_in_channels": [64] * 3,
    "encoder_in_channels": [32, 64, 128],
    "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "num_denoising": 30,
}
_WIDTHS = [16, 32, 64, 128]
_BACKBONES = {
    "rt_detr_v2": {"embedding_size": 16, "hidden_sizes": _WIDTHS, "depths": [1] * 4},
    "d_fine": {
        "stage_in_channels": [16, *_WIDTHS[:-1]],
        "stage_mid_channels": [16, 16, 32, 64],
        "stage_out_channels": _WIDTHS,
        "hidden_sizes": _WIDTHS,
        "stage_num_blocks": [1] * 4,
        "stage_numb_of_layers": [2] * 4,
    },
}


def copy_first_images(voc, folder):
    """One more image is there for the trainer to validate on."""
    names = sorted(path.stem for path in (voc / "Annotations").glob("*.xml"))[: IMAGES + 1]
    for subfolder, suffix in (("Annotations", ".xml"), ("JPEGImages", ".jpg")):
        (folder / subfolder).mkdir(parents=True)
        for name in names:
            shutil.copy(voc / subfolder / (name + suffix), folder / subfolder)
    (folder / "ImageSets/Main").mkdir(parents=True)
    (folder / "ImageSets/Main/train.txt").write_text("\n".join(names[:IMAGES]))
    (folder / "ImageSets/Main/val.txt").write_text(names[IMAGES])
    return [folder / "JPEGImages" / f"{name}.jpg" for name in names[:IMAGES]]


def start_of(family, folder):
    """The flags that say what to train. RetinaNet has an ImageNet backbone and its default rate."""
    if family == "retinanet":
        return ["--model", family, "--backbone_weights", "timm/resnet18.a1_in1k", "--image_size", 128]
    backbone = NETWORKS[family]["backbone_config"] | _BACKBONES[family]
    network = NETWORKS[family] | _NARROW | {"backbone_config": backbone}
    seeded_detector(family, network, target_size=(160, 160), num_queries=60).save_pretrained(folder)
    return ["--weights", folder, "--lr", 2e-3, "--lr_backbone", 2e-3, "--batch_size", IMAGES]


def main(family: Literal["rt_detr_v2", "d_fine", "retinanet"], voc: Path, out: Path, /, epochs: int = 200) -> None:
    def run(*arguments):
        if status := command(list(map(str, arguments))):
            raise SystemExit(status)

    images = copy_first_images(voc, out / "data")
    data = ["--data", out / "data"]
    trained = ["--weights", out / "run/last"]
    schedule = ["--epochs", epochs, "--eval_every", epochs, "--augmentation", "none"]
    run("train", *data, *start_of(family, out / "start"), *schedule, "--output_dir", out / "run")
    run("evaluate", *data, *trained, "--split", "train", "--output_dir", out / "evaluation")
    run("predict", *images, *trained, "--threshold", 0.4, "--output_dir", out / "pictures")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
