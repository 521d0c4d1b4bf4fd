"""Which of a model's parameters train at which rate."""

import re
from typing import NamedTuple

from torch import nn

from fastdetr.models.detector import Detector
from fastdetr.training.config import ResolvedConfig


class Group(NamedTuple):
    """Parameters that the optimiser treats alike. `rate` is before the schedule."""

    parameters: list[nn.Parameter]
    rate: float
    weight_decay: float


def parameter_groups(model: Detector, config: ResolvedConfig, class_heads_apart: bool) -> list[Group]:
    """Returns the group at `lr`, then those that the family declares, and then the class heads if they are apart.

    Stored optimiser state goes by position. For DETR, the first two groups are the original's.
    """
    main = Group([], config.lr, config.weight_decay)
    class_heads = Group([], config.lr_class_head, config.weight_decay)
    by_pattern = {}
    for declared in model.family.parameter_groups:
        rate = getattr(config, declared.rate) * declared.factor
        by_pattern[declared.pattern] = Group([], rate, config.weight_decay if declared.has_weight_decay else 0.0)

    def group_of(name: str) -> Group:
        if class_heads_apart and model.is_class_head(name):
            return class_heads
        return next((group for pattern, group in by_pattern.items() if re.search(pattern, name)), main)

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            group_of(name).parameters.append(parameter)
    groups = [main, *by_pattern.values()]
    return [*groups, class_heads] if class_heads.parameters else groups
