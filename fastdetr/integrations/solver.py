"""Our solver beneath a matcher whose own code must keep running."""

from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import nn

from fastdetr import ops
from fastdetr.integrations.machinery.rebinding import OverOurLeaf, Rebound
from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import mix_in
from fastdetr.ops.linear_assignment import is_within_limits

# Below this, SciPy has finished before our op has checked its arguments.
_FEWEST_ENTRIES = 5000


def linear_sum_assignment(cost_matrix: Any, maximize: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """scipy.optimize.linear_sum_assignment, with its arguments, results and errors."""
    matrix = np.asarray(cost_matrix)
    suits_us = matrix.ndim == 2 and matrix.dtype in (np.float32, np.float64) and is_within_limits(*matrix.shape)
    if suits_us and matrix.size >= _FEWEST_ENTRIES and not maximize:
        row_of_column, status = ops.linear_assignment(torch.from_numpy(matrix.copy()))
        if status == 0:
            rows = row_of_column.numpy()
            columns = np.flatnonzero(rows >= 0)
            columns = columns[np.argsort(rows[columns])]
            return rows[columns], columns
    return optimize.linear_sum_assignment(matrix, maximize)


class OverOurSolver(OverOurLeaf):
    """Runs the host's `forward` with our solver in place of SciPy's."""

    rebound = Rebound(lambda name, value: linear_sum_assignment if value is optimize.linear_sum_assignment else value)


def replace_solver(module: nn.Module) -> str | None:
    """For any module whose `forward` calls SciPy's solver."""
    if not OverOurSolver.rebound.changes(type(module)):
        return None
    mix_in(module, OverOurSolver)
    return "its own code runs, over our solver"


REPLACERS: list[Replacer] = [Replacer("loss", replace_solver)]
