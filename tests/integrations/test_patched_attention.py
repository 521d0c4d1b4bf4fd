"""A patched attention module, against its host."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import fastdetr


def host_and_patched(**options):
    host = nn.MultiheadAttention(16, 2, **options).to(DEVICE)
    return host, fastdetr.patch(copy.deepcopy(host))


def weights_of(attention, tokens, **options):
    return attention(tokens, tokens, tokens, **options)[1]


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


def after_refilling_the_mask(attention, tokens):
    padding = torch.tensor([[False] * 4 + [True]] * 2, device=DEVICE)
    weights = weights_of(attention, tokens, key_padding_mask=padding)
    padding.fill_(False)
    return weights


def changed_in_place(attention, tokens):
    weights = weights_of(attention, tokens)
    weights[:, 0] = 0
    weights *= 2
    return weights


def saved_and_loaded(attention, tokens):
    file = io.BytesIO()
    torch.save(weights_of(attention, tokens), file)
    return torch.load(io.BytesIO(file.getvalue())).detach()


def first_read_in_inference_mode(attention, tokens):
    weights = weights_of(attention, tokens)
    with torch.inference_mode():
        weights[0].sum()
    return weights


def made_in_inference_mode(attention, tokens):
    with torch.inference_mode():
        weights = weights_of(attention, tokens)
    return torch.tensor(weights.cpu().numpy())


USES = {
    "each head": lambda attention, tokens: weights_of(attention, tokens, average_attn_weights=False),
    "autograd function": lambda attention, tokens: ReverseGradient.apply(weights_of(attention, tokens)),
    "reentrant checkpoint": lambda attention, tokens: checkpoint(weights_of, attention, tokens, use_reentrant=True),
    "checkpoint": lambda attention, tokens: checkpoint(weights_of, attention, tokens, use_reentrant=False),
    "as_tensor": lambda attention, tokens: torch.as_tensor(weights_of(attention, tokens), dtype=torch.float64),
    "list": lambda attention, tokens: torch.tensor(weights_of(attention, tokens).tolist()),
    "deepcopy": torch.no_grad()(lambda attention, tokens: copy.deepcopy(weights_of(attention, tokens))),
    "refilled mask": after_refilling_the_mask,
    "in place": changed_in_place,
    "saved": saved_and_loaded,
    "read in inference mode": first_read_in_inference_mode,
    "made in inference mode": made_in_inference_mode,
}


@pytest.mark.parametrize("use", USES)
def test_the_weights_serve_as_the_hosts_do(use):
    tokens = torch.randn(5, 2, 16, device=DEVICE)

    def result(attention):
        leaf = tokens.clone().requires_grad_()
        weights = USES[use](attention, leaf)
        if weights.requires_grad:
            weights.square().sum().backward()
        return weights + 0, leaf.grad

    host, patched = host_and_patched()
    torch.testing.assert_close(result(patched), result(host))


def test_weights_read_after_autocast_have_the_hosts_dtype():
    tokens = torch.randn(5, 2, 16, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        expected, actual = [weights_of(attention, tokens) for attention in host_and_patched()]
    torch.testing.assert_close(actual + 0, expected, atol=2e-2, rtol=0)


def test_a_dropped_weight_passes_no_gradient():
    _, patched = host_and_patched(dropout=0.5)
    tokens = torch.randn(9, 1, 16, device=DEVICE, requires_grad=True)
    weights = weights_of(patched, tokens, average_attn_weights=False)
    assert (weights == 0).any()
    assert not torch.autograd.grad(weights[weights == 0].sum(), tokens)[0].any()


def test_weights_that_nobody_reads_are_not_computed():
    _, patched = host_and_patched()
    tokens = torch.randn(5, 2, 16, device=DEVICE)
    weights = weights_of(patched, tokens)
    assert weights.shape == (2, 5, 5) and weights.requires_grad
    assert "value" not in vars(weights)
    weights.sum()
    assert "value" in vars(weights)


@pytest.mark.parametrize(("owner", "name"), [(nn.MultiheadAttention, "forward"), (F, "multi_head_attention_forward")])
def test_a_monkeypatch_of_pytorch_is_kept(owner, name, monkeypatch):
    host, patched = host_and_patched()
    original = getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *arguments, **options: [2 * result for result in original(*arguments, **options)]
    )
    tokens = torch.randn(5, 2, 16, device=DEVICE)
    torch.testing.assert_close(patched(tokens, tokens, tokens), host(tokens, tokens, tokens))


class IndexesTheRegistry(nn.Module):
    is_causal = False

    def forward(self, heads):
        assert "sdpa" in ALL_ATTENTION_FUNCTIONS and "sdpa" in ALL_ATTENTION_FUNCTIONS.valid_keys()
        return ALL_ATTENTION_FUNCTIONS["sdpa"](self, heads, heads, heads, None)[0]


def test_a_module_may_use_transformers_registry_as_a_mapping():
    heads = torch.randn(1, 2, 5, 8, device=DEVICE)
    torch.testing.assert_close(fastdetr.patch(IndexesTheRegistry())(heads), IndexesTheRegistry()(heads))
