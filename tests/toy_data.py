"""A small dataset of coloured rectangles, written in each format."""

import json
import zlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

NAMES = ["blue", "green", "red"]


def scenes(count, seed):
    """Each image with its (label, x1, y1, x2, y2). The second has no object."""
    rng = np.random.default_rng(seed)
    for index in range(count):
        width, height = [(96, 64), (64, 80), (80, 80)][index % 3]
        image, objects = Image.new("RGB", (width, height), "grey"), []
        image.putpixel((0, 0), (seed, index, 0))  # an exact copy of another split's image would be left out
        for _ in range(0 if index == 1 else 1 + index % 2):
            label, x, y = int(rng.integers(3)), int(rng.integers(width - 32)), int(rng.integers(height - 32))
            objects.append((label, x, y, x + int(rng.integers(16, 32)), y + int(rng.integers(16, 32))))
            ImageDraw.Draw(image).rectangle([x, y, objects[-1][3] - 1, objects[-1][4] - 1], NAMES[label])
        yield f"{seed}_{index:02}", image, objects


def put(path, content=None):
    """Writes text, JSON or an image. By default it is an 80 x 60 image of noise, which differs from path to path."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        content = Image.fromarray(np.random.default_rng(zlib.crc32(bytes(path))).integers(0, 256, (60, 80), np.uint8))
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")


# One object in an 80 x 60 image, in each format.
CORNERS = [10, 6, 50, 36]
YOLO_ROW = "0 0.375 0.35 0.5 0.5\n"


def coco_of(file_names, category=None, **fields):
    category = category or {"id": 1, "name": "bolt"}
    annotation = {"category_id": category["id"], "bbox": [10, 6, 40, 30], "line": [10, 6, 40, 30], **fields}
    return {
        "images": [{"id": name, "file_name": name, "width": 80, "height": 60} for name in file_names],
        "annotations": [annotation | {"image_id": name} for name in file_names],
        "categories": [category],
    }


def put_coco(root, split, file_names, **options):
    """`file_names` may be a count."""
    if isinstance(file_names, int):
        file_names = [f"{split}{number}.png" for number in range(file_names)]
    put(f"{root}/annotations/instances_{split}.json", coco_of(file_names, **options))
    for name in file_names:
        put(f"{root}/images/{name}")


def voc_of(file_name):
    box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*CORNERS)
    bolt = f"<object><name>bolt</name><bndbox>{box}</bndbox></object>"
    return f"<annotation><filename>{file_name}</filename>{bolt}</annotation>"


def _splits(train, val):
    return [
        (name, list(scenes(count, seed)))
        for seed, (name, count) in enumerate({"train": train, "val": val}.items())
        if count
    ]


def write_coco(root, train=8, val=5, change=lambda contents: None, roboflow=False):
    for split, items in _splits(train, val):
        contents = {
            "images": [],
            "annotations": [],
            "categories": [{"id": n + 1, "name": name} for n, name in enumerate(NAMES)],
        }
        for number, (stem, image, objects) in enumerate(items, 1):
            put(root / (split if roboflow else f"{split}2017") / f"{stem}.png", image)
            contents["images"].append(
                {"id": number, "file_name": f"{stem}.png", "width": image.width, "height": image.height}
            )
            for label, x1, y1, x2, y2 in objects:
                shapes = {
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "line": [x1, y1, x2 - x1, y2 - y1],
                    "segmentation": [[x1, y1, x2, y1, x2, y2, x1, y2]],
                }
                identity = {"id": len(contents["annotations"]) + 1, "image_id": number, "category_id": label + 1}
                contents["annotations"].append(identity | shapes | {"area": (x2 - x1) * (y2 - y1), "iscrowd": 0})
        change(contents)
        put(
            root / (f"{split}/_annotations.coco.json" if roboflow else f"annotations/instances_{split}2017.json"),
            json.dumps(contents),
        )
    return root


def write_voc(root, train=8, val=5, beside=False):
    for split, items in _splits(train, val):
        if not beside:
            put(root / "ImageSets/Main" / f"{split}.txt", "".join(f"{stem}\r\n" for stem, _, _ in items))
        for stem, image, objects in items:
            put(root / (split if beside else "JPEGImages") / f"{stem}.png", image)
            box = "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin>"
            box += "<xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
            body = "".join(box.format(NAMES[label], *corners) for label, *corners in objects)
            size = f"<size><width>{image.width}</width><height>{image.height}</height></size>"
            put(
                root / (split if beside else "Annotations") / f"{stem}.xml",
                f"<annotation><filename>old.jpg</filename>{size}{body}</annotation>",
            )
    return root


def write_yolo(root, train=8, val=5, roboflow=False):
    place = "{split}/{kind}" if roboflow else "{kind}/{split}"
    settings = f"names: {NAMES}\npath: /somewhere/else\n"
    for split, items in _splits(train, val):
        settings += f"{split}: {'../' * roboflow}{place.format(split=split, kind='images')}\n"
        for stem, image, objects in items:
            put(root / place.format(split=split, kind="images") / f"{stem}.png", image)
            w, h = image.size
            rows = [
                f"{n} {(x1 + x2) / 2 / w} {(y1 + y2) / 2 / h} {(x2 - x1) / w} {(y2 - y1) / h}\n"
                for n, x1, y1, x2, y2 in objects
            ]
            if rows:
                put(root / place.format(split=split, kind="labels") / f"{stem}.txt", "".join(rows))
    put(root / "data.yaml", settings)
    return root
