"""A weight file or folder that has been opened, and what a reader of one format must provide."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from fastdetr.config import Fields, ModelConfig
from fastdetr.models import storage
from fastdetr.runtime.files import JsonObject, read_json
from fastdetr.weights.tensors import State, read_file, state_of


@dataclass
class WeightSource:
    """The contents of a file, or of a folder with a config.json."""

    path: Path
    contents: dict[str, Any]  # all that the weight file holds
    state: State  # the model's tensors among those
    config: JsonObject  # a folder's config.json, or a checkpoint's own; empty if there is none

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads a local file or folder. A model.safetensors beside a config.json stands for its folder."""
        if path.name == storage.WEIGHTS and path.with_name(storage.CONFIG).exists():
            path = path.parent
        contents = read_file(path)
        config = contents.get("config")
        if path.is_dir():
            if not (path / storage.CONFIG).exists():
                raise FileNotFoundError(f"{path} has no {storage.CONFIG}")
            config = read_json(path / storage.CONFIG)
        return cls(path, contents, state_of(contents), config if isinstance(config, dict) else {})

    @property
    def is_ours(self) -> bool:
        """Whether fastdetr wrote it."""
        return "format_version" in self.config


class Reader(Protocol):
    """A module that reads other people's weights. A family lists its readers."""

    def family_of(self, source: WeightSource) -> str | None:
        """Returns the name of the model's family, or None if the source is not in this format."""

    def read(self, source: WeightSource, overrides: Fields) -> tuple[ModelConfig, State]:
        """Returns the model's config, and its tensors under our keys. `overrides` tell what the source may not."""
