"""The mask ops against `grid_sample` and PyTorch's own losses."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, KERNEL_DTYPES, assert_all_close, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from mask_cases import mask_targets

import fastdetr
from fastdetr import Targets, ops

BACKENDS = ["auto", "fused", "reference"]
sizes = st.tuples(st.integers(1, 12), st.integers(1, 12))
samplings = st.sampled_from(["bilinear", "nearest"])


def sampled(masks, points, mode="bilinear"):
    grid = (2 * points.double() - 1)[:, None].expand(len(masks), -1, -1, -1)
    return F.grid_sample(masks[:, None].double(), grid, mode=mode, align_corners=False).flatten(1)


def two_losses(logits, truth):
    logits, truth = torch.broadcast_tensors(logits, truth)
    p = logits.sigmoid()
    dice = 1 - (2 * (p * truth).sum(-1) + 1) / ((p + truth).sum(-1) + 1)
    return torch.stack([F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(-1), dice])


def random_points(*shape):
    """Multiples of 1/64, so that some lie exactly between two pixels. Some are off the mask."""
    return torch.randint(-8, 73, (*shape, 2)).to(DEVICE) / 64


def problem(queries=3, points=20):
    targets = Targets.from_list(mask_targets([2, 0, 1]), masks=True)
    pairs = torch.tensor([[0, 0, 2], [1, 2, 0], [1, 0, 0]], device=DEVICE)
    return torch.randn(3, queries, 6, 5, device=DEVICE), targets, pairs, torch.rand(3, points, 2, device=DEVICE)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=6)
@given(
    counts=st.lists(st.sampled_from([0, 1, 3, 35]), min_size=1, max_size=2),
    queries=st.sampled_from([1, 34]),
    points=st.sampled_from([1, 19, 40]),
    size=sizes,
    target_size=sizes,
    sampling=samplings,
    shared=st.booleans(),
)
def test_cost(backend, counts, queries, points, size, target_size, sampling, shared):
    torch.manual_seed(0)
    dicts = mask_targets(counts, size=target_size)
    masks = 8 * torch.randn(len(counts), queries, *size, device=DEVICE)
    points = random_points(1 if shared else len(counts), points)
    targets = Targets.from_list(dicts, max(counts) + 1, masks=True)
    with fastdetr.backend(backend):
        cost = ops.mask_cost(masks, targets, points, cost_mask=2, cost_dice=3, sampling=sampling)
    assert cost.shape == (len(counts), queries, max(counts) + 1) and cost.dtype == torch.float32
    for image, count in enumerate(counts):
        own = points[0 if shared else image][None]
        losses = two_losses(sampled(masks[image], own)[:, None], sampled(dicts[image]["masks"], own, sampling))
        assert_all_close([cost[image, :, :count]], [2 * losses[0] + 3 * losses[1]], atol=1e-4, rtol=1e-5)
        assert not cost[image, :, count:].any()


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=8)
@given(
    pairs=st.integers(0, 5),
    points=st.sampled_from([1, 19, 1100]),
    size=st.one_of(sizes, st.just((50, 45))),
    target_size=sizes,
    sampling=samplings,
    soft=st.booleans(),
)
def test_loss_and_gradient(backend, pairs, points, size, target_size, sampling, soft):
    torch.manual_seed(0)
    dicts = mask_targets([2, 2], size=target_size)
    for target in dicts if soft else ():
        target["masks"] = torch.rand(target["masks"].shape, device=DEVICE)
    targets = Targets.from_list(dicts, masks=True)
    masks = 8 * torch.randn(2, 2, *size[::-1], device=DEVICE).mT
    image, query, target = named = torch.randint(2, (3, pairs)).to(DEVICE)
    points = random_points(pairs, points)
    truth = sampled(torch.stack([own["masks"] for own in dicts])[image, target], points, sampling)
    with fastdetr.backend(backend):
        actual = with_gradients(lambda x: ops.mask_loss(x, targets, named, points, sampling=sampling), [masks])
    expected = with_gradients(lambda x: two_losses(sampled(x[image, query], points), truth), [masks])
    assert_all_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@settings(max_examples=8)
@given(candidates=st.sampled_from([1, 50, 4500]), share=st.floats(0, 1), scale=st.sampled_from([0, 1 / 64, 1, 2**100]))
def test_the_least_certain_points_are_kept_and_ties_go_to_the_earlier(backend, candidates, share, scale):
    torch.manual_seed(0)
    # Small integers, which every version samples without rounding.
    masks = float(scale) * torch.randint(-9, 10, (3, 3, 8, 4)).to(DEVICE)
    pairs, points, extra = problem()[2], random_points(3, candidates), random_points(3, 2)
    keep = round(share * candidates)
    with fastdetr.backend(backend):
        chosen = ops.uncertain_points(masks, pairs, points, keep, extra)
    for pair, certainty in enumerate(sampled(masks[pairs[0], pairs[1]], points).abs().tolist()):
        kept = sorted(sorted(range(candidates), key=certainty.__getitem__)[:keep])
        assert torch.equal(chosen[pair], torch.cat([points[pair, kept], extra[pair]]))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_pixel_or_a_failed_matching_gives_nan_to_its_own_pair(backend):
    masks, targets, pairs, points = problem(points=200)
    masks[0, 1, 3, 3] = torch.nan
    pairs[1, 2] = -1

    def losses(masks):
        return ops.mask_loss(masks, targets, pairs, ops.uncertain_points(masks, pairs, points, 3))

    with fastdetr.backend(backend):
        values, gradient = with_gradients(losses, [masks])
        cost = ops.mask_cost(masks, targets, points)
    assert values.isnan().tolist() == [[True, False, True]] * 2
    assert gradient.isnan().flatten(2).any(2).nonzero().tolist() == [[0, 1], [2, 0]]
    assert cost.isnan().nonzero().tolist() == [[0, 1, 0], [0, 1, 1]]


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("scale", [0, 2.0**-14, 2.0**10, torch.inf])
def test_the_kernel_gradient_follows_any_loss_scale(dtype, scale, unwritten_is_nan):
    masks, targets, pairs, points = problem()
    results = []
    for backend in ("fused", "reference"):
        with fastdetr.backend(backend):
            scales = torch.full((2, 3), scale)
            results.append(
                with_gradients(lambda x: ops.mask_loss(x, targets, pairs, points), [masks.to(dtype)], scales)
            )
    if scale == torch.inf:  # a GradScaler must see it
        assert not results[0][1].isfinite().all()
    else:
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_the_backward_pass_keeps_no_predictions_alive(backend):
    leaf, targets, pairs, points = problem()
    masks = 2 * leaf.requires_grad_()
    memory = weakref.ref(masks.untyped_storage())
    with fastdetr.backend(backend):
        losses = ops.mask_loss(masks, targets, pairs, points)
    del masks
    gc.collect()  # Triton's interpreter leaves cycles
    assert memory() is None and losses.requires_grad


def test_the_order_of_the_points_changes_no_bit_of_the_scattered_gradient():
    masks, targets, pairs, points = problem(points=600)
    only_cross_entropy = torch.tensor([[1.0], [0.0]]).expand(2, 3)
    with fastdetr.backend("fused"):
        gradients = [
            with_gradients(lambda x, own=own: ops.mask_loss(x, targets, pairs, own), [masks], only_cross_entropy)[1]
            for own in (points, points.flip(1))
        ]
    assert torch.equal(*gradients)


def test_integer_masks_become_boolean_and_an_empty_image_may_have_any_shape():
    dicts = mask_targets([2, 0])
    expected = dicts[0]["masks"]
    dicts[0]["masks"], dicts[1]["masks"] = 255 * expected.byte(), torch.zeros(0, device=DEVICE)
    targets = Targets.from_list(dicts, masks=True)
    assert targets.masks.values.dtype == torch.bool and torch.equal(targets.to_list()[0]["masks"], expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, t, p, k: ops.mask_cost(m[None], t, k), r"logits \[B, Q, h, w\]"),
        (lambda m, t, p, k: ops.mask_cost(m[:2], t, k[:2]), "2 images have predictions but 3"),
        (lambda m, t, p, k: ops.mask_cost(m, t, k[:2]), r"\[3 or 1, K, 2\]"),
        (lambda m, t, p, k: ops.mask_cost(m, t, k, sampling="cubic"), "bilinear, nearest"),
        (lambda m, t, p, k: ops.mask_cost(m, Targets(*t.tensors()), k), "masks=True"),
        (lambda m, t, p, k: ops.mask_loss(m, t, p[:2], k), r"integers \[3, P\]"),
        (lambda m, t, p, k: ops.mask_loss(m, t, p, k[:, :0]), "K of at least 1"),
        (lambda m, t, p, k: ops.mask_loss(m, t, p, k.requires_grad_()), "no gradient"),
        (lambda m, t, p, k: ops.mask_loss(m[:, :2].cpu(), t.to("cpu"), p.cpu(), k.cpu()), "query 2, target 0 is not"),
        (lambda m, t, p, k: ops.uncertain_points(m, p, k, 21), "cannot keep 21 of 20"),
        (lambda *_: Targets.from_list(mask_targets([1]) + mask_targets([1], size=(3, 3)), masks=True), "pad them"),
        (lambda *_: Targets.from_list([mask_targets([1])[0] | {"masks": torch.ones(2, 3, 3)}], masks=True), "2 masks"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(*problem())


@pytest.mark.gpu
@pytest.mark.parametrize("pair", [(3, 0, 0), (-1, 0, 0), (0, 3, 0), (0, 0, 2), (1, 0, 0), (0, 0, -1)])
def test_a_pair_out_of_range_gives_nan_on_a_gpu(pair):
    masks, targets, pairs, points = problem()
    pairs[:, 1] = torch.tensor(pair)
    for backend in ("fused", "reference"):
        with fastdetr.backend(backend):
            assert ops.mask_loss(masks, targets, pairs, points).isnan().tolist() == [[False, True, False]] * 2
