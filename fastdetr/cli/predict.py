from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fastdetr.cli.options import Predict
from fastdetr.data.images import image_size, images_under, read_image
from fastdetr.data.masks import encode_masks
from fastdetr.inference.inputs import Inputs
from fastdetr.inference.predictor import Predictor, Result
from fastdetr.runtime.files import write_json
from fastdetr.runtime.log import progress
from fastdetr.viz.overlay import attention_sheet, overlay

# Suffixes of their own, so that a picture never replaces an input nor becomes one.
_OVERLAY, _ATTENTION = ".pred.jpg", ".attention.jpg"


def run(options: Predict) -> None:
    paths = _image_paths(options.inputs)
    options.output_dir.mkdir(parents=True, exist_ok=True)
    settings: dict[str, Any] = {
        name: getattr(options, name) for name in ("threshold", "device", "precision", "batch_size")
    }
    predictor = Predictor(options.weights, **settings, **options.overrides())
    stems, entries = _unique_stems(paths), {}
    try:
        for index, result in progress(_results(predictor, paths, options), "predict", len(paths), unit="img"):
            entries[index] = {"image": str(paths[index]), "detections": _as_json(result)}
            if options.overlays:
                entries[index]["overlay"] = name = stems[index] + _OVERLAY
                overlay(read_image(paths[index]), result).save(options.output_dir / name, quality=90)
            if "decoder_attention" in result:
                entries[index]["attention"] = name = stems[index] + _ATTENTION
                attention_sheet(read_image(paths[index]), result, options.points).save(
                    options.output_dir / name, quality=90
                )
    finally:
        if entries:  # a damaged image does not lose the results before it
            write_json(options.output_dir / "predictions.json", [entries[index] for index in sorted(entries)])
    found = sum(len(entry["detections"]) for entry in entries.values())
    print(f"{found} detections in {len(paths)} images: {options.output_dir / 'predictions.json'}")


def _results(predictor: Predictor, paths: list[Path], options: Predict) -> Iterator[tuple[int, Result]]:
    if options.attention or options.points:
        return ((index, predictor.attention(path, options.points)) for index, path in enumerate(paths))
    return ((index, predictor.named(result)) for index, result in predictor.stream(Inputs(paths)))


def _image_paths(inputs: list[Path]) -> list[Path]:
    if not inputs:
        raise ValueError("give at least one image or folder")
    paths = []
    for given in inputs:
        found = (
            [path for path in images_under(given) if not path.name.endswith((_OVERLAY, _ATTENTION))]
            if given.is_dir()
            else [given]
        )
        if not found:
            raise ValueError(f"{given} holds no images")
        image_size(found[0])  # a wrong path should not have to wait for the weights
        paths += found
    return list(dict.fromkeys(paths))


def _unique_stems(paths: list[Path]) -> list[str]:
    stems: dict[str, str] = {}  # by their folded case, which is how some file systems compare them
    repeats: dict[str, int] = {}
    for path in paths:
        base = stem = path.stem[:100]
        while stem.casefold() in stems:
            repeats[base] = repeats.get(base, 1) + 1
            stem = f"{base}-{repeats[base]}"
        stems[stem.casefold()] = stem
    return list(stems.values())


def _as_json(result: Result) -> list[dict[str, Any]]:
    plural, singular = ("lines", "line") if "lines" in result else ("boxes", "box")
    columns = {
        "label": result["labels"] if isinstance(result["labels"], list) else result["labels"].tolist(),
        "name": result["names"],
        "score": result["scores"].double().round(decimals=5).tolist(),
        singular: result[plural].double().round(decimals=2).tolist(),
    } | ({"mask": encode_masks(result["masks"])} if "masks" in result else {})
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
