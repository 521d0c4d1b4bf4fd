"""The assignment problem, solved by SciPy."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SOLVED, INVALID_COST, INFEASIBLE, INVALID_COUNT = range(4)


class Inputs(NamedTuple):
    cost: Tensor  # fp32 or fp64 [..., Q, T]
    num_targets: Tensor | None  # int64 [...]
    auction: bool


def linear_assignment(inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Returns each target's query [..., T] and each problem's status [...], on the CPU."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and rarely needed

    *batch, queries, capacity = inputs.cost.shape
    problems = math.prod(batch)
    matrices = inputs.cost.reshape(problems, queries, capacity).cpu().numpy()
    counts = [capacity] * problems if inputs.num_targets is None else inputs.num_targets.flatten().tolist()
    query_of_target = np.full((problems, capacity), -1, np.int64)
    status = np.full(problems, SOLVED, np.int32)
    for index, count in enumerate(counts):
        matrix = matrices[index, :, :count]
        if not 0 <= count <= capacity:
            status[index] = INVALID_COUNT
        elif not (matrix > -np.inf).all():
            status[index] = INVALID_COST
        else:
            try:
                matched_queries, matched_targets = linear_sum_assignment(matrix)
                query_of_target[index, matched_targets] = matched_queries
            except ValueError:
                status[index] = INFEASIBLE
    return torch.from_numpy(query_of_target).view(*batch, capacity), torch.from_numpy(status).view(batch)
