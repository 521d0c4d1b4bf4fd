"""transformers' attention modules and mask matchers: their own `forward`, calling our ops."""

from typing import Any

import torch
from torch import Tensor

from fastdetr import ops
from fastdetr.integrations.swapping import Left, mix_in, with_globals


class _Attentions:
    """Stands in for their registry, and so leaves the model's config and its masks as they are."""

    @classmethod
    def get_interface(cls, name: str, default: Any) -> Any:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        return cls.attention if name == "sdpa" else ALL_ATTENTION_FUNCTIONS.get_interface(name, default)

    @staticmethod
    def attention(
        module: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        **options: Any,
    ) -> Any:
        mask = attention_mask
        # Without dropout, PyTorch's own is as fast on a CPU, and on a GPU if there is no mask either.
        gains = dropout > 0 or (mask is not None and not q.is_cpu)
        plain = (
            not getattr(module, "is_causal", True) and q.shape[1] == k.shape[1] and options.get("position_bias") is None
        )
        if not (gains and plain and (mask is None or (mask.dtype == torch.bool and mask.dim() == 4))):
            from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, q, k, v, mask, dropout=dropout, scaling=scaling, **options)
        masks: dict[str, Any] = {}
        if mask is not None and mask.shape[1] == 1 and (mask.shape[2] == 1 or mask.stride(2) == 0):
            masks["key_padding_mask"] = ~mask[:, 0, 0].expand(len(q), -1)
        elif mask is not None:
            masks["attn_mask"] = ~mask.expand(-1, -1, q.shape[2], -1)
        return ops.attention(q, k, v, dropout_p=dropout, scale=scaling, **masks).transpose(1, 2).contiguous(), None


class FusedAttention:
    unpatched_class: Any

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.fused_forward(self.unpatched_class)(self, *arguments, **options)

    @staticmethod
    @torch.compiler.assume_constant_result
    def fused_forward(kind: Any) -> Any:
        return with_globals(kind.forward, ALL_ATTENTION_FUNCTIONS=_Attentions)


def _is_theirs(module: Any) -> bool:
    return type(module).forward.__module__.startswith("transformers.models.")


def replace_attention(module: Any) -> str | None:
    if (
        not _is_theirs(module)
        or not type(module).__name__.endswith("Attention")
        or any(type(child).__name__.endswith("Attention") for child in module.children())
    ):
        return None
    if "Deformable" in type(module).__name__.removeprefix("DeformableDetr"):
        raise Left("deformable attention stays theirs")
    if (
        hasattr(type(module).forward, "__wrapped__")
        or "ALL_ATTENTION_FUNCTIONS" not in type(module).forward.__code__.co_names
    ):
        raise Left("it does not go through transformers' attention interface")
    mix_in(module, FusedAttention)
    return "fused attention, where that is faster than sdpa"


def _solve(cost: Tensor) -> tuple[Tensor, Tensor]:
    """As scipy.optimize.linear_sum_assignment."""
    return ops.index_pairs(ops.linear_assignment(cost[None]), cost[None], cost.shape[1:])[0]


class SolvingMatcher:
    unpatched_class: Any

    @torch.no_grad()
    def forward(self, *arguments: Any, **options: Any) -> Any:
        return with_globals(self.unpatched_class.forward, linear_sum_assignment=_solve)(self, *arguments, **options)


def replace_mask_matcher(module: Any) -> str | None:
    if not _is_theirs(module) or not type(module).__name__.endswith("HungarianMatcher"):
        return None
    with_globals(type(module).forward, linear_sum_assignment=_solve)
    mix_in(module, SolvingMatcher)
    return "their cost with our solver"
