"""Times reading a COCO split of train2017's size: `python benchmarks/reading.py FOLDER`.

It writes the dataset into FOLDER first, unless that exists. The images are tiny, since only their headers are read.
"""

import io
import json
import random
import sys
import time
from pathlib import Path

from PIL import Image

from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted

SPLITS = {"train2017": (118_000, 860_000), "val2017": (5_000, 36_000)}  # images and boxes
WIDTH, HEIGHT = 64, 48


def write(folder):
    rng = random.Random(0)
    picture = io.BytesIO()
    Image.new("RGB", (WIDTH, HEIGHT)).save(picture, "JPEG")
    (folder / "annotations").mkdir(parents=True)
    for split, (image_count, box_count) in SPLITS.items():
        (folder / split).mkdir()
        images = []
        for number in range(image_count):
            name = f"{rng.getrandbits(48):015}.jpg"
            (folder / split / name).write_bytes(picture.getvalue() + name.encode())  # so that no two are alike
            images.append({"id": number, "file_name": name, "width": WIDTH, "height": HEIGHT})
        annotations = [
            {
                "id": number,
                "image_id": rng.randrange(image_count),
                "category_id": rng.randrange(80),
                "bbox": [round(rng.uniform(2, HEIGHT / 2), 2) for _ in range(4)],
                "area": 100.0,
                "iscrowd": 0,
            }
            for number in range(box_count)
        ]
        categories = [{"id": number, "name": f"class {number}"} for number in range(80)]
        contents = {"images": images, "annotations": annotations, "categories": categories}
        (folder / f"annotations/instances_{split}.json").write_text(json.dumps(contents))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not folder.exists():
        write(folder)
    start = time.perf_counter()
    split = DataFolder(folder, Wanted()).read("train")
    print(f"read {len(split)} images and {len(split.labels)} boxes in {time.perf_counter() - start:.2f} s")
