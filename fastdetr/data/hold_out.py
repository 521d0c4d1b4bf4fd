"""The images that validate when a dataset has no validation split. Only selection.py calls this."""

import os
from collections import Counter

import numpy as np

from fastdetr.data.folder import Dataset
from fastdetr.data.identity import fingerprint_of
from fastdetr.data.overlap import Images
from fastdetr.data.record import Side, SplitRecord
from fastdetr.data.summary import some_names

HELD_OUT_SHARE = 0.1


def held_out(
    dataset: Dataset,
    train: Images,
    seed: int,
    resumed: SplitRecord | None,
    inherited: SplitRecord | None,
    remarks: list[str],
) -> np.ndarray:
    """Returns which of the training split's images validate, as booleans, and adds a line to `remarks`.

    The records are those of `selection.for_training`.
    """
    earlier = resumed or inherited
    sides = np.full(len(train.split), Side.UNUSED)
    if earlier is not None:
        sides = earlier.sides(train.identities, trust_paths=resumed is not None or earlier.is_of(dataset.root))
    is_same_data = resumed is not None and (resumed.is_of(dataset.root) or (sides != Side.UNUSED).any())
    if resumed is not None and is_same_data:
        held = _as_recorded(train, sides, resumed)
        origin = "as the run recorded"
    else:
        held = _drawn(train.photos(), sides, seed)
        origin = f"seed {seed}"
        if (sides[held] == Side.TRAINING).any():
            origin += "; the starting weights were trained on them, so expect high scores"
    if held.all():
        raise ValueError("there is no validation split, and one photo is too few to hold any out")
    remarks.append(
        f"there is no validation split, so {held.sum()} of the {len(held)} {train.split.name} images "
        f"are held out ({origin})"
    )
    return held


def _drawn(photos: list[str], sides: np.ndarray, seed: int) -> np.ndarray:
    """Takes the photos whose names hash lowest, with all their copies. The order of the list plays no part."""
    side_of: dict[str, int] = {}
    for photo, side in zip(photos, sides.tolist(), strict=True):
        side_of[photo] = max(side, side_of.get(photo, side))

    def rank(photo: str) -> tuple[int, str, str]:
        name_hash, path_hash = (
            fingerprint_of(os.fsencode(f"{seed} {text}")) for text in (os.path.basename(photo), photo)
        )
        return side_of[photo], name_hash, path_hash

    copies = Counter(photos)
    any_unseen = any(side != Side.TRAINING for side in side_of.values())
    missing = max(1, round(HELD_OUT_SHARE * len(photos)))
    held: set[str] = set()
    for photo in sorted(side_of, key=rank):
        if missing <= 0 or (any_unseen and side_of[photo] == Side.TRAINING):
            break
        held.add(photo)
        missing -= copies[photo]
    return np.array([photo in held for photo in photos])


def _as_recorded(images: Images, sides: np.ndarray, record: SplitRecord) -> np.ndarray:
    """The recorded validation images, and any new copies of them. Other new images train."""
    held = sides == Side.VALIDATION
    is_new = sides == Side.UNUSED
    if not held.any() or (held.sum() < len(record.validation) and is_new.any()):
        gone = sorted(record.validation.keys() - set(images.paths(held)))
        raise ValueError(
            f"the run validated on images that are no longer in the {images.split.name} split ({some_names(gone)}), "
            "so its hold-out cannot be followed; put them back, or name a split to score"
        )
    photos = np.array(images.photos())
    return held | (is_new & np.isin(photos, photos[held]))
