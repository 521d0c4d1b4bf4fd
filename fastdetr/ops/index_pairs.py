"""From an assignment to the index pairs that DETR's own matcher returns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdetr.structures.results import Assignment, Indices


def index_pairs(assignment: Assignment, cost: Tensor, counts: Sequence[int]) -> Indices:
    """Lists one layer's pairs per image, as SciPy would, without waiting for the device.

    A failed problem still gets its usual number of pairs. They start at the query with the most non-finite costs,
    so that a loss on them is NaN and not a plausible number.

    Args:
        assignment: What `linear_assignment` gave for the cost.
        cost: [B, Q, T], or [B, G, Q / G, T] for G groups of queries.
        counts: Each image's number of targets, as Python integers.

    Returns:
        For each image, int64 (queries, targets), sorted by query. Queries are counted over all groups.
    """
    query_of_target, status = assignment
    if cost.dim() not in (3, 4) or query_of_target.shape != (*cost.shape[:-2], cost.shape[-1]):
        shapes = f"{tuple(cost.shape)} and {tuple(query_of_target.shape)}"
        raise ValueError(f"cost and query_of_target must be one layer's [B, Q, T] and [B, T], got {shapes}")
    if len(counts) != cost.shape[0]:
        raise ValueError(f"there are {len(counts)} counts for {cost.shape[0]} images")
    if any([not 0 <= count <= cost.shape[-1] for count in counts]):
        raise ValueError(f"counts must be within 0..{cost.shape[-1]}, the cost's number of targets, got {list(counts)}")
    if cost.dim() == 3:
        cost, query_of_target, status = cost[:, None], query_of_target[:, None], status[:, None]
    _, groups, group_size, capacity = cost.shape
    if group_size == 0 or capacity == 0:
        return [(query_of_target.new_zeros(0), query_of_target.new_zeros(0)) for _ in counts]

    slots = torch.arange(capacity, device=cost.device)
    worst_query = (~cost.isfinite()).sum(3).argmax(2, keepdim=True)
    stand_ins = ((worst_query + slots) % group_size).where(slots < group_size, -1)
    query_of_target = query_of_target.where(status[..., None] == 0, stand_ins)

    # Padding must sort last even in a failed problem, which has a stand-in for every slot.
    is_real = torch.stack([slots < count for count in counts])[:, None]
    first_query = torch.arange(groups, device=cost.device)[:, None] * group_size
    queries = (query_of_target + first_query).where((query_of_target >= 0) & is_real, groups * group_size)
    sorted_queries, order = queries.flatten(1).sort(1)
    sorted_targets = order % capacity
    lengths = [groups * min(count, group_size) for count in counts]
    return [(sorted_queries[image, :length], sorted_targets[image, :length]) for image, length in enumerate(lengths)]
