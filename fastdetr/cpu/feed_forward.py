"""A feed-forward network on very many tokens, on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fastdetr.cpu.onednn import prefers_onednn

_HIDDEN_ENTRIES_PER_BLOCK = 1 << 21


def in_blocks(feed_forward: Callable[[Tensor], Tensor], tokens: Tensor, hidden_width: int) -> Tensor:
    """Returns `feed_forward(tokens)` on any device, for a function that treats each of the tokens [..., N] alone.

    On a CPU it takes a block of tokens at a time, and computes the hidden layer again in the backward pass. A block's
    hidden layer stays in the cache. A whole one would be fresh pages from the kernel, which cost more than its product.
    """
    rows_per_block = max(1, _HIDDEN_ENTRIES_PER_BLOCK // hidden_width)
    if not prefers_onednn(tokens) or tokens.shape[:-1].numel() <= 2 * rows_per_block:
        return feed_forward(tokens)
    blocks = tokens.flatten(0, -2).split(rows_per_block)
    if torch.is_grad_enabled():
        outputs = [checkpoint(feed_forward, block, use_reentrant=False) for block in blocks]
    else:
        outputs = [feed_forward(block) for block in blocks]
    return torch.cat(outputs).unflatten(0, tokens.shape[:-1])
