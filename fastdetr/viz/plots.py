"""Precision-recall and training curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastdetr.runtime.files import replacing

# Class names are text, even with dollar signs in them.
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False}
_MOST_IN_LEGEND = 10


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110)


@matplotlib.rc_context(_PLAIN_TEXT)
def precision_recall(curves: Sequence[tuple[str, Any, Any]], title: str, path: Path) -> None:
    """Of many curves, the best and the worst five are named."""
    figure = Figure((7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    ranked = sorted(curves, key=lambda curve: -sum(curve[2]))
    half = _MOST_IN_LEGEND // 2
    named = ranked if len(ranked) <= _MOST_IN_LEGEND else ranked[:half] + ranked[-half:]
    for _, recall, precision in ranked[half:-half] if named is not ranked else ():
        axes.plot(recall, precision, color="0.85", linewidth=0.7)
    lines = [axes.plot(recall, precision)[0] for _, recall, precision in named]
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
    figure.legend(lines, [name[:40] for name, _, _ in named], loc="outside right upper")
    _save(figure, path)


@matplotlib.rc_context(_PLAIN_TEXT)
def training_curves(history: Sequence[Mapping[str, Any]], metric: str, path: Path) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    for axes, key, title in zip(
        figure.subplots(1, 2), ("train_loss", f"test_{metric}"), ("training loss", f"validation {metric}"), strict=True
    ):
        entries = [entry for entry in history if key in entry]
        axes.plot([entry["epoch"] + 1 for entry in entries], [entry[key] for entry in entries], marker=".")
        axes.set(xlabel="epoch", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _save(figure, path)
