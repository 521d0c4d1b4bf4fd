"""The `fastdetr` command. Nothing here imports torch until a command runs."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import tyro

from fastdetr.cli.options import Bench, Doctor, Evaluate, Export, Predict
from fastdetr.training.config import TrainConfig

_COMMANDS: dict[str, Any] = {
    "bench": Bench,
    "doctor": Doctor,
    "predict": Predict,
    "evaluate": Evaluate,
    "train": TrainConfig,
    "export": Export,
}


def main(arguments: Sequence[str] | None = None) -> int:
    # Page faults on large tensors are a good part of a CPU run. PyTorch reads this when it is imported.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        options = _parse(arguments)
        command = next(name for name, kind in _COMMANDS.items() if isinstance(options, kind))
        return importlib.import_module(f"fastdetr.cli.{command}").run(options) or 0
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(arguments: Sequence[str] | None) -> object:
    description = "Fast DETR-style detection."
    return tyro.extras.subcommand_cli_from_dict(
        _COMMANDS, prog="fastdetr", description=description, args=arguments, use_underscores=True
    )
