"""Finds the image that an annotation means, for every format.

The path is tried as it is written. Otherwise the one file under the data folder that fits it best is taken.
If several fit equally well, or the best one probably belongs to another annotation, the error names them.
"""

import functools
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from fastdetr.config import Size
from fastdetr.data.images import image_size
from fastdetr.data.layout import distinctive_parts, folded, role_of, split_word
from fastdetr.data.listing import IMAGE_SUFFIXES, files_under, suffix_of, with_suffix
from fastdetr.data.summary import some_names


class Reference(NamedTuple):
    """An annotation's mention of an image."""

    written: str  # the path, as the annotation has it
    source: str  # the annotation's file
    bases: tuple[str, ...]  # the folders that the path may be relative to, in order
    size: Size | None = None  # as annotated
    stem: str | None = None  # if given, any image with this stem is a candidate, whatever its suffix
    remembered_folder: str = ""  # where the image was when it was labelled; it only breaks ties


class _Place(NamedTuple):
    """Where an annotation points, and where a candidate lies. The last two are relative to the data folder."""

    written: str
    source: str
    candidate: str


class _Fit(NamedTuple):
    """How well a folder suits an annotation. The larger is the better, and earlier fields count for more."""

    ending_as_written: int
    clues_met: int
    ending_as_source: int
    is_explained: bool  # it has no name that the annotation does not lead to, such as `thumbs`


class ImageFinder:
    """The files under one data folder, `root`. They are listed when they are first needed."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._names_in: Callable[[str], frozenset[str]] = functools.cache(_file_names)
        self._fit: Callable[[_Place, str], _Fit] = functools.cache(_fit)
        self._within: Callable[[str], str] = functools.cache(lambda folder: os.path.relpath(folder or os.curdir, root))

    @functools.cached_property
    def files(self) -> list[str]:
        """All files under the data folder, sorted."""
        return files_under(self.root)

    def find_all(self, references: Sequence[Reference], split: str) -> list[str]:
        """Returns the path of each image of one split.

        An image with no candidate at all keeps its path as written, and is reported when it is opened.
        """
        references = list(references)
        paths = []
        searched = []
        for index, reference in enumerate(references):
            path = self.as_written(reference.written, reference.bases)
            if path is None:
                if not self._candidates(reference):  # tools that work in a browser write URLs
                    references[index] = reference._replace(written=_path_in_url(reference.written))
                if path := self._best_candidate(references[index], split):
                    searched.append(index)
            paths.append(path or self._expected_path(references[index]))
        if searched:
            self._refuse_strays(references, paths, searched, split)
        _refuse_shared_files(references, paths, set(searched))
        return paths

    def as_written(self, written: str, bases: tuple[str, ...]) -> str | None:
        """Returns the path of the file `written` under the first of `bases` that has it."""
        folder, slash, name = written.replace("\\", "/").rpartition("/")
        for prefix in _prefixes(folder + slash, bases):
            if name in self._names_in(prefix):
                return prefix + name
        return None

    def with_stem(self, stem: str) -> list[str]:
        """Returns all images whose name without its suffix is `stem`, in any case."""
        return self._by_stem.get(folded(stem), [])

    def lies_with(self, image: str, source: str) -> bool:
        """Whether an image is where the annotation file `source` would be expected to have it."""
        return self._fit(self._place("", source, image), "").is_explained

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for path in with_suffix(self.files, IMAGE_SUFFIXES):
            stem = path[path.rfind(os.sep) + 1 : path.rfind(".")]
            index.setdefault(folded(stem), []).append(path)
        return index

    def _place(self, written: str, source: str, candidate: str) -> _Place:
        return _Place(
            written=written.replace("\\", "/").rpartition("/")[0],
            source=self._within(source.rpartition(os.sep)[0]),
            candidate=self._within(candidate.rpartition(os.sep)[0]),
        )

    def _candidates(self, reference: Reference) -> list[str]:
        if reference.stem is not None:
            return self.with_stem(reference.stem)
        name = _name(reference.written)
        stem, _, suffix = name.rpartition(".")
        found = with_suffix(self.with_stem(stem), [f".{suffix.lower()}"])
        return found or self.with_stem(name)  # it may have been written without its suffix

    def _best_candidate(self, reference: Reference, split: str) -> str | None:
        candidates = self._candidates(reference)
        if len(candidates) <= 1:
            return candidates[0] if candidates else None
        name = _name(reference.written)
        remembered = distinctive_parts(reference.remembered_folder)
        criteria: list[Callable[[str], tuple[int, ...] | int]] = [
            lambda path: self._fit(self._place(reference.written, reference.source, path), split),
            lambda path: (folded(_name(path)) == folded(name), _name(path) == name),
            lambda path: _has_size(path, reference.size),
            lambda path: _common_ending(remembered, distinctive_parts(os.path.dirname(path))),
        ]
        for criterion in criteria:
            scores = [criterion(path) for path in candidates]
            best = max(scores)
            candidates = [path for path, score in zip(candidates, scores, strict=True) if score == best]
            if len(candidates) == 1:
                return candidates[0]
        if all(os.path.samefile(path, candidates[0]) for path in candidates):
            return candidates[0]
        raise ValueError(
            f"{reference.source} names {reference.written}, which could be any of {some_names(candidates)}; "
            "write its path in full, or remove the others"
        )

    def _expected_path(self, reference: Reference) -> str:
        folder, slash, name = reference.written.replace("\\", "/").rpartition("/")
        for prefix in _prefixes(folder + slash, reference.bases):
            if self._names_in(prefix) and not reference.source.startswith(prefix):
                return prefix + name
        return f"{self.root}{os.sep}{folder.lstrip('/')}{slash}{name}"

    def _refuse_strays(
        self, references: Sequence[Reference], paths: list[str], searched: list[int], split: str
    ) -> None:
        """Folders often number their frames alike. A namesake must not stand in for an image that is missing.

        So if some images lie in a folder that their annotation names, all with that clue must.
        """
        places = [
            self._place(reference.written, reference.source, path)
            for reference, path in zip(references, paths, strict=True)
        ]
        found = {place for place, path in zip(places, paths, strict=True) if self.as_written(path, ("",))}
        confirmed = set().union(*(_clues(place, split) & _words(place.candidate) for place in found))
        any_explained = any(self._fit(place, split).is_explained for place in found)
        contradicted = {place for place in found if (_clues(place, split) & confirmed) - _words(place.candidate)}
        for index in searched:
            reference, path, place = references[index], paths[index], places[index]
            has_other_name = reference.stem is not None and folded(_name(path)) != folded(_name(reference.written))
            may_be_a_mask = has_other_name and any_explained and not self._fit(place, split).is_explained
            if place in contradicted or may_be_a_mask:
                raise FileNotFoundError(
                    f"image {reference.written} of {reference.source} is missing from the folder of the others; "
                    f"{path} has its name, but may be another picture"
                )


def _refuse_shared_files(references: Sequence[Reference], paths: list[str], searched: set[int]) -> None:
    """One file may spell an image's path twice. Any other two mentions are meant to be two images."""
    if len(set(paths)) == len(paths):
        return
    first_with_path: dict[str, int] = {}
    for index, path in enumerate(paths):
        first = first_with_path.setdefault(path, index)
        one, other = references[first], references[index]
        was_guessed = first in searched or index in searched
        if (one.source != other.source or (was_guessed and one.written != other.written)) and os.path.exists(path):
            raise FileNotFoundError(
                f"only {path} fits both {one.written} of {one.source} and {other.written} of {other.source}, "
                "so the image of one of them is missing"
            )


def image_ids(stems: Sequence[str], paths: Sequence[str], root: str) -> list[str]:
    """For formats that have no ids: the stems, or where two are alike, the images' paths within `root`."""
    counts = Counter(stems)
    return [
        stem if counts[stem] == 1 else os.path.relpath(path, root).replace(os.sep, "/")
        for stem, path in zip(stems, paths, strict=True)
    ]


def as_on_disk(path: str) -> str:
    """Returns a path in the case and accents that it has here. Windows and macOS take any spelling."""
    folder, name = os.path.split(path)
    if os.path.exists(path) or folder == path:
        return path
    folder = as_on_disk(folder)
    entries = os.listdir(folder or os.curdir) if os.path.isdir(folder or os.curdir) else []
    alike = [entry for entry in entries if folded(entry) == folded(name)]
    return os.path.join(folder, alike[0] if len(alike) == 1 else name)


def _fit(place: _Place, split: str) -> _Fit:
    parts = distinctive_parts(place.candidate)
    clues = _clues(place, split)
    return _Fit(
        ending_as_written=_common_ending(distinctive_parts(place.written), parts),
        clues_met=len(clues & _words(place.candidate)),
        ending_as_source=_common_ending(distinctive_parts(place.source), parts),
        is_explained=all(_words(part) & clues for part in parts),
    )


def _clues(place: _Place, split: str) -> set[str]:
    """The words that an annotation leads one to expect in its image's path."""
    return set(distinctive_parts(place.written)) | _words(place.source) | _words(split)


def _words(folder: str) -> set[str]:
    """A path's distinctive names, and the roles that they name, so that `valid` and `val_images` agree."""
    parts = distinctive_parts(folder)
    roles = (role_of(split_word(part) or "") for part in parts)
    return {*parts, *filter(None, roles)}


def _common_ending(one: Sequence[str], other: Sequence[str]) -> int:
    length = 0
    while length < min(len(one), len(other)) and one[-1 - length] == other[-1 - length]:
        length += 1
    return length


def _has_size(path: str, size: Size | None) -> bool:
    if size is None:
        return False
    try:
        image_size(path, size)
    except (OSError, ValueError):
        return False
    return True


def _path_in_url(url: str) -> str:
    """A query is a signature, or else holds the path itself, as in Label Studio's `local-files/?d=night/1.jpg`."""
    path, *values = map(unquote, re.split(r"[?&]\w[\w-]*=", url) if "?" in url else [url])
    return next((part for part in (path, *values) if suffix_of(part) in IMAGE_SUFFIXES), path)


def _name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


@functools.lru_cache(maxsize=4096)
def _prefixes(folder: str, bases: tuple[str, ...]) -> tuple[str, ...]:
    """`folder` under each base, ending in a separator. `..` stays, since a link changes where it leads."""
    paths = (os.path.join(base, folder) or os.curdir for base in bases)
    return tuple(os.path.join(path if os.pardir in folder else os.path.normpath(path), "") for path in paths)


def _file_names(folder: str) -> frozenset[str]:
    """One listing of a folder is much quicker than a look for each of its files."""
    try:
        with os.scandir(folder) as entries:
            return frozenset(entry.name for entry in entries if not entry.is_dir())
    except (OSError, ValueError):
        return frozenset()
