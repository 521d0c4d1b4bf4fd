"""Finding and safely reading weight files."""

import argparse
import hashlib
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

State = dict[str, Tensor]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_TORCH_HUB_HOSTS = ("download.pytorch.org", "dl.fbaipublicfiles.com")
# The original's launcher puts paths in `args`. They load as pure ones, which cannot touch the disk.
_PLAIN_DATA: list[Any] = [argparse.Namespace] + [
    (pure, f"{module}.{name}")
    for module in ("pathlib", "pathlib._local")  # the latter in Python 3.13
    for pure in (PurePosixPath, PureWindowsPath)
    for name in (pure.__name__, pure.__name__.removeprefix("Pure"))
]


def locate(source: str | os.PathLike[str]) -> Path:
    """Returns the local file or folder for a path, an https URL or a Hub id, and downloads it if need be."""
    path = Path(source).expanduser()
    text = os.fspath(source)
    if path.exists():
        return path
    if text.startswith("https://"):
        return _from_url(text)
    is_hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)
    if not is_hub_id or path.parent.is_dir() or path.suffix in (".pth", ".pt", ".bin", ".safetensors"):
        raise FileNotFoundError(f"no weights at {text}")
    return _from_hub(text)


def _from_url(url: str) -> Path:
    address = urlsplit(url)
    name = PurePosixPath(address.path).name or "weights"
    checksum = re.search(r"-(?!\d+\.)([0-9a-f]{8,})\.", name)  # torch.hub's convention; digits alone are a date
    cached = Path(torch.hub.get_dir(), "checkpoints")
    # torchvision and the original cache their files by name, which a checksum makes unique. Others' may clash.
    if not (checksum and address.hostname in _TORCH_HUB_HOSTS):
        cached /= hashlib.sha256(url.encode()).hexdigest()[:16]
    cached /= name
    if not cached.exists():
        cached.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(cached), checksum[1] if checksum else None)
        except (OSError, RuntimeError) as error:
            raise OSError(f"cannot download {url}: {error}") from None
    return cached


def _from_hub(repository: str) -> Path:
    from huggingface_hub import snapshot_download

    for name in _WEIGHT_FILES:
        try:
            folder = Path(snapshot_download(repository, allow_patterns=["*.json", name]))
        except Exception as error:  # the client's errors share no base class
            cause = str(error).strip().partition("\n")[0]
            raise OSError(f"{repository} is not a local path, and the Hub did not serve it: {cause}") from None
        if (folder / name).exists():
            break
    return folder


def read_file(path: Path) -> dict[str, Any]:
    """Returns a file's contents, or those of a folder's weight file. A pickle may hold only data."""
    if path.is_dir():
        found = [path / name for name in _WEIGHT_FILES if (path / name).exists()]
        if not found:
            raise FileNotFoundError(f"{path} holds no {' or '.join(_WEIGHT_FILES)}")
        path = found[0]
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(_PLAIN_DATA):
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"loading it would run {culprit[1]}, and only tensors and plain data are allowed"
            if culprit
            else "it is not a checkpoint"
        )
        raise ValueError(f"{path} was refused: {cause}") from None
    except (SafetensorError, RuntimeError, EOFError, KeyError, IndexError) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"{path} is damaged or is not a weight file: {cause}") from None
    if not isinstance(contents, dict):
        raise ValueError(f"{path} holds a {type(contents).__name__}, not a state dict")
    return contents


def state_of(contents: Mapping[str, Any]) -> State:
    """Returns the tensors of a bare state dict or of a checkpoint, without DistributedDataParallel's prefix."""
    state = next((contents[name] for name in ("model", "state_dict") if isinstance(contents.get(name), dict)), contents)
    return {key.removeprefix("module."): value for key, value in state.items() if isinstance(value, Tensor)}


def load_exactly(module: torch.nn.Module, state: Mapping[str, Tensor], source: object) -> None:
    """Loads a state dict that must fit exactly, or raises a one-line ValueError that names `source`."""
    for key, tensor in module.state_dict().items():
        if key in state and state[key].shape != tensor.shape:
            raise ValueError(f"{key} is {tuple(state[key].shape)} in {source}, but {tuple(tensor.shape)} in the model")
    missing, extra = module.load_state_dict(state, strict=False)
    if missing:
        raise ValueError(f"{source} lacks {len(missing)} tensors that the model needs, such as {missing[0]}")
    if extra:
        raise ValueError(f"{source} has {len(extra)} tensors that the model has no place for, such as {extra[0]}")
