"""`fastdetr predict`."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from fastdetr.cli.options import Predict
from fastdetr.data.images import image_size, read_image
from fastdetr.data.listing import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES, files_under, suffix_of
from fastdetr.data.masks import encode_masks
from fastdetr.data.summary import some_names
from fastdetr.inference.feeder import ErrorHandler
from fastdetr.inference.inputs import Inputs
from fastdetr.inference.predictor import Predictor, Result
from fastdetr.runtime.files import JsonObject, write_json, writing
from fastdetr.runtime.log import logger, progress
from fastdetr.viz.overlay import attention_sheet, overlay

# Suffixes of their own, so that a picture never replaces an input nor becomes one.
_OVERLAY = ".pred.jpg"
_ATTENTION = ".attention.jpg"
_MOST_STEM_BYTES = 200  # file systems take names of 255 bytes
_LONGEST_JPEG_SIDE = 65500


def run(options: Predict) -> int:
    """Writes predictions.json and the pictures. It returns 1 if any image could not be read, after doing the others."""
    paths = _image_paths(options.inputs)
    _require_a_readable_image(paths)
    options.output_dir.mkdir(parents=True, exist_ok=True)
    predictor = Predictor(
        options.weights,
        threshold=options.threshold,
        device=options.device,
        precision=options.precision,
        batch_size=options.batch_size,
        **options.overrides(),
    )
    stems = _unique_stems(paths)
    entries: dict[int, JsonObject] = {}
    errors: dict[int, Exception] = {}
    output = options.output_dir / "predictions.json"
    try:
        results = _results(predictor, paths, options, on_error=errors.__setitem__)
        for index, result in progress(results, "predict", len(paths), unit="img"):
            entries[index] = {"image": str(paths[index]), "detections": _as_json(result)}
            entries[index] |= _draw(paths[index], result, stems[index], options)
    except BaseException:
        # What was found is kept, but it does not replace the complete results of an earlier run.
        _write_entries(output.with_name("predictions.partial.json"), entries)
        raise
    _write_entries(output, entries)

    for index in sorted(errors):
        cause = str(errors[index])
        print(f"error: {cause if str(paths[index]) in cause else f'{paths[index]}: {cause}'}", file=sys.stderr)
    if entries:
        found = sum(len(entry["detections"]) for entry in entries.values())
        failures = f" ({len(errors)} more failed)" if errors else ""
        print(f"{found} detections in {len(entries)} images{failures}: {output}")
    return 1 if errors else 0


def _results(
    predictor: Predictor, paths: list[Path], options: Predict, on_error: ErrorHandler
) -> Iterator[tuple[int, Result]]:
    if not (options.attention or options.points):
        for index, result in predictor.stream(Inputs(paths), on_error=on_error):
            yield index, predictor.named(result)
        return
    for index, path in enumerate(paths):
        try:
            image = read_image(path)
        except (OSError, ValueError) as error:
            on_error(index, error)
        else:
            yield index, predictor.attention(image, options.points)


def _image_paths(inputs: list[Path]) -> list[Path]:
    if not inputs:
        raise ValueError("give at least one image or folder")
    paths = []
    for given in inputs:
        paths += _images_in(given) if given.is_dir() else [given]
    return list(dict.fromkeys(paths))


def _images_in(folder: Path) -> list[Path]:
    files = [path for path in files_under(folder) if not path.endswith((_OVERLAY, _ATTENTION))]
    unread = [path for path in files if suffix_of(path) in UNREADABLE_SUFFIXES]
    if unread:
        logger.warning(f"left {len(unread)} images unread, whose format is not supported ({some_names(unread)})")
    images = [Path(path) for path in files if suffix_of(path) in IMAGE_SUFFIXES]
    if not images:
        raise ValueError(f"{folder} holds no images")
    return images


def _require_a_readable_image(paths: list[Path]) -> None:
    """A wrong path should not have to wait for the weights."""
    errors = []
    for path in paths:
        try:
            image_size(path)
        except (OSError, ValueError) as error:
            errors.append(error)
        else:
            return
    raise ValueError(some_names(map(str, errors)))


def _unique_stems(paths: list[Path]) -> list[str]:
    stems: dict[str, str] = {}  # by their folded case, which is how some file systems compare them
    repeats: dict[str, int] = {}
    for path in paths:
        base = path.stem
        while len(os.fsencode(base)) > _MOST_STEM_BYTES:
            base = base[:-1]
        stem = base
        while stem.casefold() in stems:
            repeats[base] = repeats.get(base, 1) + 1
            stem = f"{base}-{repeats[base]}"
        stems[stem.casefold()] = stem
    return list(stems.values())


def _draw(path: Path, result: Result, stem: str, options: Predict) -> dict[str, str]:
    """Saves one image's pictures, and returns their names."""
    has_attention = "decoder_attention" in result
    if not (options.overlays or has_attention):
        return {}
    pixels = read_image(path)
    names = {}
    if options.overlays:
        names["overlay"] = stem + _OVERLAY
        _save_jpeg(overlay(pixels, result), options.output_dir / names["overlay"])
    if has_attention:
        names["attention"] = stem + _ATTENTION
        _save_jpeg(attention_sheet(pixels, result, options.points), options.output_dir / names["attention"])
    return names


def _save_jpeg(picture: Image.Image, path: Path) -> None:
    picture.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
    with writing(path):
        picture.save(path, quality=90)


def _write_entries(path: Path, entries: dict[int, JsonObject]) -> None:
    if entries:
        write_json(path, [entries[index] for index in sorted(entries)])


def _as_json(result: Result) -> list[JsonObject]:
    labels = result["labels"]
    columns = {
        "label": labels if isinstance(labels, list) else labels.tolist(),
        "name": result["names"],
        "score": result["scores"].double().round(decimals=5).tolist(),
    }
    for plural, singular in (("boxes", "box"), ("lines", "line")):
        if plural in result:
            columns[singular] = result[plural].double().round(decimals=2).tolist()
    if "masks" in result:
        columns["mask"] = encode_masks(result["masks"])
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
