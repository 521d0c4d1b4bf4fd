"""The `fastdetr` command. Nothing here imports torch until a command runs."""

import dataclasses
import importlib
import os
import sys
from collections.abc import Callable, Sequence

import tyro

from fastdetr.cli.options import Bench, Doctor, Evaluate, Export, Predict
from fastdetr.training.config import TrainConfig

_COMMANDS: dict[str, Callable[..., object]] = {
    "bench": Bench,
    "doctor": Doctor,
    "predict": Predict,
    "evaluate": Evaluate,
    "train": TrainConfig,
    "export": Export,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, by default the one in `sys.argv`, and returns its exit status. Bad input gets one line."""
    # Page faults on large tensors are a good part of a CPU run. PyTorch reads this when it is imported.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        options = _parse(sys.argv[1:] if arguments is None else arguments)
        command = next(name for name, kind in _COMMANDS.items() if type(options) is kind)
        return importlib.import_module(f"fastdetr.cli.{command}").run(options) or 0
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        print(f"error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse(arguments: Sequence[str]) -> object:
    options = tyro.extras.subcommand_cli_from_dict(
        _COMMANDS, prog="fastdetr", description="Fast DETR-style detection.", args=arguments, use_underscores=True
    )
    if not isinstance(options, TrainConfig):
        return options
    # A resumed run keeps its own settings but for those typed, even if one is typed at its default.
    flags = (argument[2:].partition("=")[0] for argument in arguments if argument.startswith("--"))
    typed = {flag.replace("-", "_").removeprefix("no_") for flag in flags}
    settings = {name: value for name, value in dataclasses.asdict(options).items() if name in typed}
    return TrainConfig(**options.given() | settings)
