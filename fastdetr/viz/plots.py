"""Precision-recall and training curves."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastdetr.runtime.files import replacing
from fastdetr.viz.fonts import family_for

# Class names are text, even with dollar signs in them.
_plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
_NAMED_AT_EACH_END = 5
_LONGEST_LABEL = 40


@_plain_text
def precision_recall(curves: Sequence[tuple[str, np.ndarray, np.ndarray]], title: str, path: Path) -> None:
    """Saves a PNG of (name, recall, precision) curves. Of many, only the best and the worst five are named."""
    figure = Figure((7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    named = sorted(curves, key=lambda curve: -curve[2].sum())
    middle = slice(_NAMED_AT_EACH_END, -_NAMED_AT_EACH_END)
    for _, recall, precision in named[middle]:
        axes.plot(recall, precision, color="0.85", linewidth=0.7)
    del named[middle]
    lines = [axes.plot(recall, precision)[0] for _, recall, precision in named]
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02), title=title)
    legend = figure.legend(lines, [name[:_LONGEST_LABEL] for name, _, _ in named], loc="outside right upper")
    for label in legend.get_texts():
        label.set_fontfamily(family_for(label.get_text()))
    _save(figure, path)


@_plain_text
def training_curves(history: Sequence[Mapping[str, float]], metric: str, path: Path) -> None:
    """Saves a PNG of the training loss and one validation metric by epoch. `history` holds the lines of log.txt."""
    figure = Figure((9, 3.6), layout="constrained")
    titles = {"train_loss": "training loss", f"test_{metric}": f"validation {metric}"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        entries = [entry for entry in history if key in entry]
        axes.plot([entry["epoch"] + 1 for entry in entries], [entry[key] for entry in entries], marker=".")
        axes.set(xlabel="epoch", title=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # `family_for` has said so, once
        figure.savefig(temporary, format="png", dpi=110)
