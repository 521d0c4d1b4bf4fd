"""Values for the ops that have no CPU kernel, or whose CPU kernel takes no generator.

Each takes the op's arguments by name. A result that is None or missing is left as the real kernel allocated it.
"""

import torch


def dropout(input, p, train, generator):
    if train is False:
        return input, torch.ones_like(input, dtype=torch.bool)
    kept = torch.rand(input.shape, generator=generator) >= p
    return input * kept * (1 / (1 - p) if p < 1 else 0), kept


def rms_norm(input, normalized_shape, weight, eps):
    dims = tuple(range(-len(normalized_shape), 0))
    rstd = (input.square().mean(dims, keepdim=True) + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return input * rstd * (1 if weight is None else weight), rstd


def rms_norm_backward(grad_out, input, normalized_shape, rstd, weight, output_mask):
    dims = tuple(range(-len(normalized_shape), 0))
    normalised = input * rstd
    grad_normalised = grad_out * (1 if weight is None else weight)
    grad_input = (grad_normalised - normalised * (grad_normalised * normalised).mean(dims, keepdim=True)) * rstd
    return grad_input, (grad_out * normalised).sum_to_size(normalized_shape)


def _attend(query, key, value, bias, seed, dropout_p=0.0, is_causal=False, scale=None, **unused):
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], 1) for tensor in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    weights = torch.ops.aten._safe_softmax(scores, -1)
    if dropout_p > 0:
        weights, _ = dropout(weights, dropout_p, True, torch.Generator().manual_seed(seed))
    return weights @ value


def _attention_gradients(grad_out, query, key, value, philox_seed, attn_bias=None, **options):
    seed = int(philox_seed.flatten()[0]) if options["dropout_p"] > 0 else 0
    leaves = [tensor.requires_grad_() for tensor in (query, key, value)]
    if attn_bias is not None:
        attn_bias = attn_bias.clone().requires_grad_()
        leaves.append(attn_bias)
    return torch.autograd.grad(_attend(query, key, value, attn_bias, seed, **options), leaves, grad_out)


def flash_attention(query, key, value, generator, **options):
    """The seed goes where the real kernel keeps its own for the backward pass."""
    seed = generator.initial_seed()
    out = _attend(query, key, value, None, seed, **options)
    logsumexp = cum_seq_q = cum_seq_k = max_q = max_k = None
    return out, logsumexp, cum_seq_q, cum_seq_k, max_q, max_k, torch.tensor([seed, 0])


def efficient_attention(query, key, value, attn_bias, generator, **options):
    seed = generator.initial_seed()
    logsumexp = None
    return _attend(query, key, value, attn_bias, seed, **options), logsumexp, torch.tensor(seed)


def efficient_attention_backward(grad_out_, **arguments):
    return _attention_gradients(grad_out_, **arguments)


HOST_VERSIONS = {
    "native_dropout": dropout,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_flash_attention_backward": _attention_gradients,
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
}
