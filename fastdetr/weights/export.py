"""Writing a model in someone else's format."""

import pkgutil
from pathlib import Path

from fastdetr.models.detector import Detector


def export(model: Detector, format_name: str, path: Path) -> None:
    """Writes a model to `path` with its family's writer for a format, or raises a ValueError if there is none."""
    family = model.family
    if format_name not in family.writers:
        others = f", only as {' or '.join(family.writers)}" if family.writers else ""
        raise ValueError(f"a {family.name} model cannot be exported as {format_name}{others}")
    pkgutil.resolve_name(family.writers[format_name])(model, path)
