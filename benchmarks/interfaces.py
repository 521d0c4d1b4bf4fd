"""Workloads for what users wait for outside the model: the loader, annotations, imports and commands."""

import functools
import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fastdetr
from fastdetr.bench.seeded import seeded_model
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.data.augmentation import Augmentation
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted
from fastdetr.data.loader import Samples
from fastdetr.data.sizing import resized

SCRATCH = tempfile.TemporaryDirectory()
# The toy model costs so little that a run on many images shows everything else.
TOY = {
    "backbone": "resnet18",
    "enc_layers": 1,
    "dec_layers": 1,
    "dim_feedforward": 256,
    "image_size": 32,
    "max_size": 54,
}
MODELS = {"R50": {}, "R152": {"backbone": "resnet152", "enc_layers": 12, "dec_layers": 12}, "toy": TOY}


def in_one_thread(call):
    """As in a loader worker."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return call()
    finally:
        torch.set_num_threads(threads)


def loader(root, device):
    split = DataFolder(root / "data/coco", Wanted()).read("val")
    samples = Samples(split, torch.arange(80), Augmentation.named("full", fastdetr.ModelConfig()))
    batches = samples.steps(0, 2, None)[:24]

    def transformers():
        from transformers import DetrImageProcessor

        processor = DetrImageProcessor(do_resize=False)

        def sample(index):
            # The same plan as ours, and only one resize, which is kinder than the usual two.
            plan, rows = samples.plan(0, index, split.size(index)), split.objects(index)
            view = plan.left, plan.top, plan.left + plan.crop[1], plan.top + plan.crop[0]
            image = (
                Image.open(split.record(index).path)
                .convert("RGB")
                .resize(plan.size[::-1], Image.Resampling.BILINEAR, view)
            )
            corner, size = split.coords[rows, :2], np.array(plan.size[::-1])
            boxes = np.hstack([corner - view[:2], split.coords[rows, 2:] - corner]) * np.tile(size / plan.crop[::-1], 2)
            if plan.mirror:
                image, boxes[:, 0] = (
                    image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
                    size[0] - boxes[:, 0] - boxes[:, 2],
                )
            objects = [
                {"bbox": box, "category_id": int(n), "area": 1.0}
                for box, n in zip(boxes.tolist(), split.labels[rows], strict=True)
            ]
            return image, {"image_id": index, "annotations": objects}

        def batch(indices):
            images, annotations = zip(*map(sample, indices), strict=True)
            return processor(list(images), annotations=list(annotations), return_tensors="pt")

        return lambda: in_one_thread(lambda: [batch(indices) is None for indices in batches])

    def ours():
        return in_one_thread(lambda: [samples[0, indices] is None for indices in batches])

    return Case(
        {OURS: lambda: ours, "transformers": transformers},
        lambda: None,
        steps_per_call=2 * len(batches),
        is_one_op=False,
    )


def annotations(images, boxes, device):
    """With polygons of COCO's usual length, which are most of such a file."""
    rng, path = random.Random(0), Path(SCRATCH.name, f"instances_{images}.json")
    polygon = json.dumps([[round(rng.uniform(0, 480), 2) for _ in range(56)]])
    entry = '{{"id":{},"image_id":{},"category_id":{},"bbox":[{:.2f},{:.2f},50.5,60.25],'
    entry += '"area":2050.5,"iscrowd":0,"segmentation":{}}}'
    rows = ",".join(
        entry.format(n, rng.randrange(images), n % 80, rng.uniform(0, 400), rng.uniform(0, 400), polygon)
        for n in range(boxes)
    )
    head = {"images": [{"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in range(images)]}
    head["categories"] = [{"id": n, "name": f"class {n}"} for n in range(80)]
    path.write_text(f'{json.dumps(head)[:-1]},"annotations":[{rows}]}}')
    return Case({OURS: lambda: lambda: DataFolder(path, Wanted()).read(None)}, lambda: None, is_one_op=False)


@functools.cache
def saved_model(name="R50"):
    seeded_model(fastdetr.ModelConfig(**MODELS[name]), torch.device("cpu")).save_pretrained(Path(SCRATCH.name, name))
    return str(Path(SCRATCH.name, name))


def process(arguments, device):
    given = [saved_model(argument) if argument in MODELS else argument for argument in arguments]

    def run():
        with tempfile.TemporaryDirectory() as empty:
            subprocess.run([sys.executable, *given], check=True, capture_output=True, cwd=empty)

    return Case({OURS: lambda: run}, lambda: None, is_one_op=False)


def command(line, device):
    return process(["-m", "fastdetr", *line.split()], device)


def with_dataset(line, train, val, size, device):
    """Seven objects an image, as in COCO. All images are links to one file."""
    rng, root = random.Random(0), Path(tempfile.mkdtemp(dir=SCRATCH.name))
    (root / "annotations").mkdir()
    for name, count in (("train2017", train), ("val2017", val)):
        (root / name).mkdir()
        for index in range(count):
            if index % 10_000 == 0:  # file systems limit the links to one file
                photo(size).save(source := root / f"{name} {index}.jpg")
            (root / name / f"{index}.jpg").hardlink_to(source)
        images = [{"id": n, "file_name": f"{n}.jpg", "height": size[0], "width": size[1]} for n in range(count)]
        boxes = ([rng.uniform(0.05, 0.5) * side for side in 2 * size[::-1]] for _ in range(7 * count))
        objects = [
            {"id": n, "image_id": n // 7, "category_id": rng.randrange(80), "bbox": box} for n, box in enumerate(boxes)
        ]
        contents = {"images": images, "annotations": objects}
        contents["categories"] = [{"id": n, "name": f"class {n}"} for n in range(80)]
        (root / f"annotations/instances_{name}.json").write_text(json.dumps(contents))
    return process(["-m", "fastdetr", *line.split(), "--data", str(root)], device)


def photo(size):
    return Image.effect_noise(resized(size, 48)[::-1], 60).resize(size[::-1]).convert("RGB")


def predict(count, size, device):
    folder = Path(SCRATCH.name, f"{count} of {size}")
    folder.mkdir(exist_ok=True)
    for index in range(count):
        photo(size).save(folder / f"{index}.jpg")
    return process(["-m", "fastdetr", "predict", str(folder), "--weights", "R50"], device)


def call(function, device):
    return Case({OURS: lambda: lambda: function(saved_model())}, saved_model, is_one_op=False)


def workloads(inputs):
    if hasattr(inputs, "root"):
        yield Workload("loader", "COCO batch 2", functools.partial(loader, inputs.root), ())
    cases = {
        "import torch, torchvision": functools.partial(process, ["-c", "import torch, torchvision"]),
        "import fastdetr and its Predictor": functools.partial(
            process, ["-c", "import torch, torchvision, fastdetr; fastdetr.Predictor"]
        ),
        "fastdetr --help": functools.partial(command, "--help"),
        "fastdetr doctor": functools.partial(command, "doctor"),
        "fastdetr bench --quick": functools.partial(command, "bench --quick"),
        "fastdetr predict, 1 image of 640x480": functools.partial(predict, 1, (480, 640)),
        "fastdetr predict, 1 image of 6400x4800": functools.partial(predict, 1, (4800, 6400)),
        "fastdetr predict, 10 images of 640x480": functools.partial(predict, 10, (480, 640)),
        "from_pretrained": functools.partial(call, fastdetr.from_pretrained),
        "Predictor(folder)": functools.partial(call, fastdetr.Predictor),
        "read 11,800 images and 86,000 boxes": functools.partial(annotations, 11_800, 86_000),
        "read 118,000 images and 860,000 boxes": functools.partial(annotations, 118_000, 860_000),
    }
    evaluate, train = "evaluate --weights {}", "train --weights {} --output_dir out --epochs 1"
    for name, line, *dataset in [
        ("evaluate, 2 images", evaluate.format("R50"), 0, 2, (480, 640)),
        ("evaluate, 20 images", evaluate.format("R50"), 0, 20, (480, 640)),
        ("evaluate, toy model, 5,000 images", evaluate.format("toy") + " --batch_size 64", 0, 5_000, (32, 48)),
        ("evaluate, toy model, 50,000 images", evaluate.format("toy") + " --batch_size 64", 0, 50_000, (32, 48)),
        ("train, 2 images", train.format("R50"), 2, 2, (480, 640)),
        ("train, 20 images", train.format("R50"), 20, 2, (480, 640)),
        ("train, toy model, 1,000 images", train.format("toy") + " --batch_size 16", 1_000, 100, (32, 48)),
        ("train, toy model, 10,000 images", train.format("toy") + " --batch_size 16", 10_000, 1_000, (32, 48)),
    ]:
        cases[f"fastdetr {name}"] = functools.partial(with_dataset, line, *dataset)
    for kind, model in itertools.product(("onnx", "transformers", "detr"), ("R50", "R152")):
        line = f"export --weights {model} --format {kind} --output exported"
        cases[f"fastdetr export, {model} to {kind}"] = functools.partial(command, line)
    for name, make in cases.items():
        yield Workload("interface", name, make, ())
