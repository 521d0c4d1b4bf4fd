"""Our attention beneath nn.MultiheadAttention, and beneath transformers' attention modules. Both are leaves: the
host's own code keeps running around them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.integrations.machinery.rebinding import OverOurLeaf, Rebound
from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in
from fastdetr.nn.attention import MultiheadAttention, has_plain_projections
from fastdetr.runtime.backends import current_backend


class PatchedMultiheadAttention(MultiheadAttention):
    """Runs PyTorch's own code under the reference backend, as every patched module runs its host's."""

    def forward(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        """Takes nn.MultiheadAttention's arguments, and returns its result."""
        if current_backend() == "reference":
            return nn.MultiheadAttention.forward(self, *arguments, **options)
        return super().forward(*arguments, **options)


def replace_multihead_attention(module: nn.Module) -> str | None:
    """For PyTorch's own class."""
    if not isinstance(module, nn.MultiheadAttention):
        return None
    if type(module) is not nn.MultiheadAttention or not has_plain_projections(module):
        raise CannotPatch("it is a subclass, or uses separate key sizes, no bias, or added keys")
    mix_in(module, PatchedMultiheadAttention)
    return "fused attention"


class _AttentionFunctions:
    """Stands in for transformers' registry, and so leaves the model's config and its masks as they are."""

    def __init__(self, registry: Any) -> None:
        self.registry = registry

    def get_interface(self, name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        return _ours_for(self.registry.get_interface(name, default))

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return _ours_for(self.registry[name])

    def __contains__(self, name: str) -> bool:
        return name in self.registry

    def __getattr__(self, name: str) -> Any:
        return getattr(self.registry, name)


def _ours_for(theirs: Callable[..., Any]) -> Callable[..., Any]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return _in_place_of_sdpa if theirs is sdpa_attention_forward else theirs


def _in_place_of_sdpa(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    visible = attention_mask
    # Without dropout, PyTorch's own is as fast on a CPU, and on a GPU if there is no mask either.
    gains = dropout > 0 or (visible is not None and not q.is_cpu)
    is_causal = options.get("is_causal") or getattr(module, "is_causal", True)
    is_plain = not is_causal and q.shape[1] == k.shape[1] and options.get("position_bias") is None
    is_boolean = visible is None or (visible.dtype == torch.bool and visible.dim() == 4)
    if not (gains and is_plain and is_boolean):
        return sdpa_attention_forward(module, q, k, v, visible, dropout=dropout, scaling=scaling, **options)
    key_padding_mask = attn_mask = None
    if visible is not None and visible.shape[1] == 1 and (visible.shape[2] == 1 or visible.stride(2) == 0):
        key_padding_mask = ~visible[:, 0, 0].expand(len(q), -1)
    elif visible is not None:
        attn_mask = ~visible
    out = ops.attention(
        q, k, v, key_padding_mask=key_padding_mask, attn_mask=attn_mask, dropout_p=dropout, scale=scaling
    )
    return out.transpose(1, 2).contiguous(), None


def _substitute(name: str, value: Any) -> Any:
    if name != "ALL_ATTENTION_FUNCTIONS":
        return value
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return _AttentionFunctions(value) if value is ALL_ATTENTION_FUNCTIONS else value


class OverOurAttention(OverOurLeaf):
    """Runs the host's `forward` with our attention in place of sdpa."""

    rebound = Rebound(_substitute)


def replace_transformers_attention(module: nn.Module) -> str | None:
    """For any module that takes its attention function from transformers' registry."""
    if not OverOurAttention.rebound.changes(type(module)):
        return None
    mix_in(module, OverOurAttention)
    return "fused attention, where that is faster than sdpa"


def _mask_with_one_row(
    config: Any,
    inputs_embeds: Tensor,
    attention_mask: Tensor | None,
    encoder_hidden_states: Tensor | None = None,
    *other_arguments: Any,
    **other_options: Any,
) -> Any:
    """transformers' mask. If it is made from padding alone its rows are all alike, and here they share memory."""
    from transformers.masking_utils import create_bidirectional_mask

    mask = create_bidirectional_mask(
        config, inputs_embeds, attention_mask, encoder_hidden_states, *other_arguments, **other_options
    )
    is_padding = attention_mask is not None and attention_mask.dim() == 2 and not (other_arguments or other_options)
    if is_padding and isinstance(mask, Tensor) and mask.dim() == 4:
        return mask[:, :, :1].expand_as(mask)
    return mask


def _substitute_mask(name: str, value: Any) -> Any:
    if name != "create_bidirectional_mask":
        return value
    is_theirs = getattr(value, "__module__", None) == "transformers.masking_utils"
    return _mask_with_one_row if is_theirs else value


class OverOurMask(OverOurLeaf):
    """Runs the host's `forward` with a padding mask that `_in_place_of_sdpa` can tell from a mask of pairs."""

    rebound = Rebound(_substitute_mask)
    keeps_module_name = True  # transformers looks up which outputs a model records by its class's full name


def replace_transformers_mask(module: nn.Module) -> str | None:
    """For an encoder or decoder that makes the mask for attention modules that we have patched."""
    if not OverOurMask.rebound.changes(type(module)):
        return None
    if not any(isinstance(part, OverOurAttention) for part in module.modules()):
        return None
    mix_in(module, OverOurMask)
    return "its padding reaches attention as a key mask"


REPLACERS: list[Replacer] = [
    Replacer("attention", replace_multihead_attention),
    Replacer("attention", replace_transformers_attention),
    Replacer("attention", replace_transformers_mask),
]
