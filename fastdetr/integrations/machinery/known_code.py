"""The versions of other people's code that an adapter may replace whole.

A trial on sample inputs cannot show that two functions are equal: it misses a term for small boxes, or one that
starts at epoch 10. So the code must be a version that was read. Their digests are in ../known/*.json, which
tools/record_digests.py writes.
"""

import base64
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType
from typing import NamedTuple, TypedDict

import torch
from torch import nn

from fastdetr.integrations.machinery.fingerprint import Fingerprint
from fastdetr.integrations.machinery.swapping import CannotPatch, host_class

FOLDER = Path(__file__).parents[1] / "known"
KNOWN: dict[str, "KnownCode"] = {}
Owner = type | FunctionType
_UNTRIED = "its code comes from a release that fastdetr has not been checked against"


class Version(TypedDict):
    """One version of a class or function, as it is stored."""

    source: str  # "module:name"
    releases: list[str]  # each "package version" or "repository commit" that has exactly this code
    digests: list[str]


class _Verdict(NamedTuple):
    fingerprint: Fingerprint
    edit: str | None  # why the code cannot be replaced


class KnownCode:
    """The versions of one class or function that all compute what one replacement does.

    Args:
        name: "file/entry": the JSON file in ../known/, and the entry in it.
        entries: For a class, the methods that the replacement stands in for.
    """

    def __init__(self, name: str, entries: Sequence[str] = ("forward",)) -> None:
        self.name = name
        self.entries = tuple(entries)
        self._verdicts: dict[Owner, _Verdict] = {}
        KNOWN[name] = self

    @functools.cached_property
    def versions(self) -> list[Version]:
        """The stored versions."""
        file, entry = self.name.split("/")
        path = FOLDER / f"{file}.json"
        return json.loads(path.read_text()).get(entry, []) if path.exists() else []

    def require(self, target: nn.Module | Owner, trial: Callable[[], None] | None = None) -> None:
        """Raises CannotPatch, naming the edited methods, unless the module, class or function is a known version.

        A release that is not recorded passes if its installed files are unmodified and `trial` does not raise.
        """
        owner = _owner_of(target)
        replaced = [name for name in self.entries if isinstance(target, nn.Module) and name in vars(target)]
        if replaced:
            raise CannotPatch(f"its {replaced[0]} has been replaced")
        verdict = self._judge(owner)
        if verdict.edit == _UNTRIED and trial is not None:
            trial()
            verdict = verdict._replace(edit=None)
        self._verdicts[owner] = verdict
        edit = self.later_edit(target)
        if edit:
            raise CannotPatch(edit)

    def later_edit(self, target: nn.Module | Owner) -> str | None:
        """Says what has been overridden or rebound, or returns None. This is quick enough for every call."""
        owner = _owner_of(target)
        edit, methods = _inspect(self.name, owner)
        if edit or not isinstance(target, nn.Module):
            return edit
        for name in methods:
            # An entry that a subclass of the patched class overrides is running already, and has called us.
            if name in self.entries:
                continue
            if name in target.__dict__ or getattr(type(target), name, None) != getattr(owner, name, None):
                return f"its {name} has been replaced"
        return None

    def distance(self, target: nn.Module | Owner) -> int:
        """How many functions set the target apart from the nearest known version."""
        return len(self._unknown_functions(Fingerprint.of(_owner_of(target), self.entries)))

    def _unknown_functions(self, fingerprint: Fingerprint) -> list[str]:
        differences = []
        for version in self.versions:
            known = set(version["digests"])
            added = fingerprint.digests - known
            missing = known - fingerprint.digests
            differences.append((len(added) + len(missing), added or missing))
        _, nearest = min(differences, key=lambda difference: difference[0], default=(0, set(self.entries)))
        return sorted({digest.partition(":")[0] for digest in nearest})

    def _judge(self, owner: Owner) -> _Verdict:
        fingerprint = Fingerprint.of(owner, self.entries)
        unknown = self._unknown_functions(fingerprint)
        if not unknown:
            return _Verdict(fingerprint, None)
        if self._is_unrecorded_release(owner, fingerprint):
            return _Verdict(fingerprint, _UNTRIED)
        verb = "is" if len(unknown) == 1 else "are"
        edit = f"its {', '.join(unknown)} {verb} edited, or of a version that fastdetr does not know"
        return _Verdict(fingerprint, edit)

    def _is_unrecorded_release(self, owner: Owner, fingerprint: Fingerprint) -> bool:
        bases = owner.__mro__ if isinstance(owner, type) else (owner,)
        sources = {f"{base.__module__}:{base.__qualname__}" for base in bases}
        versions = [version for version in self.versions if version["source"] in sources]
        if not versions or any(digest.endswith(":unreadable") for digest in fingerprint.digests):
            return False
        package = versions[0]["source"].partition(".")[0]
        release = installed_release(package)
        if release is None or any(release in version["releases"] for version in versions):
            return False
        return all(_is_as_installed(package, Path(file)) for file in fingerprint.files)


def _owner_of(target: nn.Module | Owner) -> Owner:
    return host_class(target) if isinstance(target, nn.Module) else target


@torch.compiler.assume_constant_result
def _inspect(name: str, owner: Owner) -> tuple[str | None, tuple[str, ...]]:
    """Any edit to the class or function, and the methods that an instance could shadow."""
    known = KNOWN[name]
    if owner not in known._verdicts:  # a patched model has been unpickled
        known._verdicts[owner] = known._judge(owner)
    fingerprint, edit = known._verdicts[owner]
    rebound = fingerprint.rebound_name()
    if rebound and not edit:
        edit = f"its {rebound} has been replaced"
    return edit, tuple(fingerprint.methods)


def installed_release(package: str) -> str | None:
    """Returns "package version", or None if pip did not install it."""
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return None


def _is_as_installed(package: str, path: Path) -> bool:
    """Whether the file has the hash that pip recorded for it."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).rstrip(b"=").decode()
    return digest in _recorded_hashes(package)


@functools.cache
def _recorded_hashes(package: str) -> set[str]:
    return {file.hash.value for file in importlib.metadata.files(package) or () if file.hash}
