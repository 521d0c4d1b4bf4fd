from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, KERNEL_DTYPES, assert_all_close, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import fastdetr
from fastdetr import ops
from fastdetr.cpu import attention as cpu_attention

pytestmark = pytest.mark.usefixtures("unwritten_is_nan")


def qkv(batch, heads, queries, keys, size, dtype=torch.float32):
    return [torch.randn(batch, heads, length, size).to(DEVICE, dtype) for length in (queries, keys, keys)]


def run(backend, inputs, **options):
    with fastdetr.backend(backend):
        return with_gradients(lambda *qkv: ops.attention(*qkv, **options), inputs)


def oracle(inputs, key_padding_mask=None, attn_mask=None, query_padding_mask=None, scale=None, dtype=torch.float64):
    """PyTorch's own attention, on the CPU if in fp64."""
    device = "cpu" if dtype == torch.float64 else DEVICE
    visible = torch.ones(*inputs[0].shape[:3], inputs[1].shape[2], dtype=torch.bool, device=DEVICE)
    if key_padding_mask is not None:
        visible &= ~key_padding_mask[:, None, None, :]
    if query_padding_mask is not None:
        visible &= ~query_padding_mask[:, None, :, None]
    if attn_mask is not None:
        visible &= ~attn_mask
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        inputs = [tensor.to(device, dtype) for tensor in inputs]
        return with_gradients(
            lambda *qkv: F.scaled_dot_product_attention(*qkv, visible.to(device), scale=scale), inputs
        )


def random_mask(*shape, share=0.4):
    return (torch.rand(shape) < share).to(DEVICE)


def trailing(length, *real):
    return (torch.arange(length) >= torch.tensor(real)[:, None]).to(DEVICE)


CASES = {
    "plain": lambda: (qkv(1, 2, 70, 130, 32), {}),
    "length one": lambda: (qkv(2, 1, 1, 1, 16), {}),
    "trailing padding": lambda: (qkv(2, 1, 33, 200, 32), dict(key_padding_mask=trailing(200, 200, 71))),
    "padded queries": lambda: (
        qkv(2, 1, 140, 140, 16),
        dict.fromkeys(["key_padding_mask", "query_padding_mask"], trailing(140, 131, 9)),
    ),
    "holes": lambda: (qkv(2, 1, 40, 90, 64), dict(key_padding_mask=random_mask(2, 90))),
    "leading padding": lambda: (qkv(1, 1, 20, 150, 16), dict(key_padding_mask=~trailing(150, 140))),
    "all keys masked": lambda: (qkv(2, 1, 20, 30, 32), dict(key_padding_mask=trailing(30, 0, 30))),
    "pair mask": lambda: (
        qkv(2, 2, 50, 70, 16),
        dict(attn_mask=random_mask(50, 70, share=0.97), key_padding_mask=random_mask(2, 70)),
    ),
    "mask per head": lambda: (qkv(2, 2, 9, 70, 16), dict(attn_mask=random_mask(2, 2, 70, 9).transpose(2, 3))),
    "mask per image": lambda: (qkv(2, 2, 9, 70, 16), dict(attn_mask=random_mask(2, 1, 1, 70))),
    "mask per query": lambda: (qkv(2, 2, 9, 70, 16), dict(attn_mask=random_mask(1, 2, 9, 1))),
    "pair mask and split keys": lambda: (qkv(1, 1, 10, 600, 32), dict(attn_mask=random_mask(10, 600))),
    "misaligned head of 24": lambda: ([t[..., :24] for t in qkv(1, 2, 20, 40, 27)], {}),
    "split keys": lambda: (qkv(2, 1, 10, 1100, 16), dict(key_padding_mask=trailing(1100, 1090, 60))),
    "head of 24": lambda: (qkv(1, 2, 20, 40, 24), dict(scale=0.7)),
    "head of 128": lambda: (qkv(1, 1, 20, 40, 128), {}),
    "negative scale": lambda: (qkv(1, 1, 20, 40, 16), dict(scale=-0.3)),
    "strided": lambda: ([t.permute(2, 0, 3, 1).contiguous().permute(1, 3, 0, 2) for t in qkv(2, 2, 20, 30, 16)], {}),
    "sequence first": lambda: (
        [t.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3) for t in qkv(2, 2, 20, 30, 16)],
        {},
    ),
    "empty batch": lambda: (qkv(0, 2, 5, 7, 16), {}),
    "no keys": lambda: (qkv(1, 2, 5, 0, 16), {}),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("backend", ["fused", "reference", "auto"])
@pytest.mark.parametrize("case", CASES)
def test_matches_pytorch(case, backend):
    inputs, options = CASES[case]()
    assert_all_close(run(backend, inputs, **options), oracle(inputs, **options), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("dropout_p", [0, 0.2])
@pytest.mark.parametrize("case", [name for name in CASES if name not in ("empty batch", "no keys")])
def test_the_cpu_path_for_large_inputs_is_the_reference(case, dropout_p, monkeypatch):
    monkeypatch.setattr(cpu_attention, "_PRODUCTS_WORTH_CROPPING", 0)
    monkeypatch.setattr(cpu_attention, "_SCORES_THAT_FIT_IN_CACHE", 1)
    inputs, options = tree_map_only(torch.Tensor, torch.Tensor.cpu, CASES[case]())
    results = []
    for backend in ("auto", "reference"):
        torch.manual_seed(3)
        results.append(run(backend, inputs, dropout_p=dropout_p, **options))
    assert_all_close(*results, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("dropout_p", [0, 0.2])
def test_a_detr_sized_call_on_a_cpu_skips_the_padding(dropout_p):
    inputs = [torch.randn(2, 4, 260, 32) for _ in range(3)]
    padding = torch.arange(260) >= torch.tensor([[260], [170]])
    results = []
    with mock.patch.object(cpu_attention, "_cropped", wraps=cpu_attention._cropped) as cropped:
        for backend in ("auto", "reference"):
            torch.manual_seed(3)
            results.append(run(backend, inputs, dropout_p=dropout_p, key_padding_mask=padding))
    assert cropped.call_count == 2
    assert_all_close(*results, atol=3e-5, rtol=1e-4)


@settings(max_examples=10)
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([16, 32, 40]), st.floats(0, 1), st.integers(0, 99))
def test_any_lengths_and_padding(queries, keys, size, share, seed):
    torch.manual_seed(seed)
    inputs, mask = qkv(1, 1, queries, keys, size), random_mask(1, keys, share=share)
    assert_all_close(run("fused", inputs, key_padding_mask=mask), oracle(inputs, mask), atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", KERNEL_DTYPES[1:])
@pytest.mark.parametrize("size", [16, 32, 64, 128])
def test_half_precision_is_at_most_twice_as_far_off_as_plain_pytorch(dtype, size):
    inputs, mask = qkv(1, 2, 100, 150, size, dtype), random_mask(1, 150)
    results = run("fused", inputs, key_padding_mask=mask), run("reference", inputs, key_padding_mask=mask)
    for ours, plain, exact in zip(*results, oracle(inputs, mask), strict=True):
        assert ours.dtype == dtype
        assert (ours.cpu() - exact).abs().max() <= 2 * (plain.cpu() - exact).abs().max()


@pytest.mark.parametrize("size", [32, 128])
def test_a_pair_mask_in_half_precision_whose_tiles_hold_several_words_of_bits(size):
    inputs, mask = qkv(1, 1, 70, 150, size, torch.float16), random_mask(70, 150)
    expected = [tensor.half() for tensor in oracle(inputs, attn_mask=mask)]
    assert_all_close([t.cpu() for t in run("fused", inputs, attn_mask=mask)], expected, atol=4e-3, rtol=4e-3)


def test_autocast_casts_the_inputs():
    with torch.autocast(DEVICE.type, torch.float16), fastdetr.backend("fused"):
        assert ops.attention(*qkv(1, 1, 4, 4, 16)).dtype == torch.float16


def test_repeated_runs_give_the_same_bits():
    inputs = qkv(1, 1, 30, 600, 32, KERNEL_DTYPES[-1])
    assert_all_close(run("fused", inputs), run("fused", inputs), atol=0, rtol=0)


def kernel_mask(q, k, p):
    """With V the identity, the output is the dropped-out attention matrix itself."""
    identity = torch.eye(k.shape[2], device=DEVICE).expand(*k.shape[:2], -1, -1)
    with fastdetr.backend("fused"):
        return ops.attention(q, k, identity, dropout_p=p) != 0


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_keeps_its_share_independently(p):
    q, k, _ = qkv(1, 2, 64, 128, 128)
    masks = torch.cat([kernel_mask(q, k, p), kernel_mask(q, k, p)], 1)[0].float()  # two heads of two calls
    noise = (masks - (1 - p)) / (p * (1 - p)) ** 0.5
    assert noise.mean().abs() < 4 / noise.numel() ** 0.5
    for first, second in [
        (noise[0], noise[1]),
        (noise[0], noise[2]),
        (noise[:, 1:], noise[:, :-1]),
        (noise[..., 1:], noise[..., :-1]),
    ]:
        assert (first * second).mean().abs() < 4 / first.numel() ** 0.5


def test_dropout_mask_has_the_spectrum_of_independent_noise():
    from fastdetr.reference.dropout import draw_keys, keep_mask

    noise = (keep_mask(*draw_keys(2, 1000, device=DEVICE), 0.1).float() - 0.9) / 0.3
    # Any dependence between rows or columns lifts the largest singular value above 2 sqrt(n).
    assert torch.linalg.matrix_norm(noise, 2) < 1.02 * 2 * 1000**0.5
    assert ((noise @ noise.T).fill_diagonal_(0).square().sum() / 999e6 - 1).abs() < 0.02


@pytest.mark.parametrize("checkpointed", [False, True])
def test_gradients_follow_the_kernels_own_mask(checkpointed):
    inputs = qkv(1, 2, 70, 64, 64)
    torch.manual_seed(5)
    keep = kernel_mask(*inputs[:2], 0.3)

    def attend(*qkv):
        return ops.attention(*qkv, dropout_p=0.3)

    torch.manual_seed(5)
    with fastdetr.backend("fused"):
        actual = with_gradients(
            lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False) if checkpointed else attend(*qkv), inputs
        )
    expected = with_gradients(lambda q, k, v: ((q @ k.mT / 8).softmax(-1) * keep / 0.7) @ v, inputs)
    assert_all_close(actual, expected, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("p", [0.2, 1.0])
def test_the_reference_drops_the_same_entries(p):
    inputs, options = CASES["split keys"]()
    results = []
    for backend in ("fused", "reference"):
        torch.manual_seed(3)
        results.append(run(backend, inputs, dropout_p=p, **options))
    assert_all_close(*results, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(key_padding_mask=torch.zeros(1, 6)), "must be boolean"),
        (dict(key_padding_mask=torch.zeros(1, 5, dtype=torch.bool)), r"shape \(1, 6\)"),
        (dict(attn_mask=torch.zeros(6, 4, dtype=torch.bool)), r"shape \(4, 6\)"),
        (dict(dropout_p=1.5), "dropout_p"),
        (dict(k=torch.zeros(1, 2, 6, 8)), r"\[B, H, Lk, D\]"),
        (dict(v=torch.zeros(1, 2, 6, 16).half()), "share a floating-point dtype"),
    ],
)
def test_bad_input_is_named(change, message):
    q, k, v = (tensor.cpu() for tensor in qkv(1, 2, 4, 6, 16))
    with pytest.raises(ValueError, match=message):
        ops.attention(**{"q": q, "k": k, "v": v, **change})
