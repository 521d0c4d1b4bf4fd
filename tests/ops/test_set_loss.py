import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, KERNEL_DTYPES, assert_all_close, random_boxes, random_targets, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_convert, box_iou, generalized_box_iou_loss, sigmoid_focal_loss

import fastdetr
from fastdetr import Targets, ops
from fastdetr.ops.set_loss import OP
from fastdetr.reference.set_loss import Inputs

pytestmark = pytest.mark.usefixtures("unwritten_is_nan")
every_backend = pytest.mark.parametrize("backend", ["fused", "reference", "auto"])
KINDS = ["cross_entropy", "softmax_focal", "focal", "varifocal", "varifocal_undetached", "iou_bce", "mal"]


def problem(counts, group_size, classes, groups=1, layers=2):
    queries = groups * group_size
    targets = Targets.from_list(random_targets(counts, classes - 1), capacity=max(counts) + 2)
    chosen = (
        torch.rand(layers, len(counts), groups, max(group_size, max(counts) + 2))
        .argsort(-1)[..., : max(counts) + 2]
        .to(DEVICE)
    )
    chosen = chosen.where((chosen < group_size) & ~targets.padding()[:, None], -1)
    targets.coords[targets.padding()], targets.labels[targets.padding()] = torch.nan, -7
    logits = 3 * torch.randn(layers, len(counts), queries, classes, device=DEVICE)
    return logits, random_boxes(layers, len(counts), queries), targets, chosen


def all_values(result):
    return torch.cat([result.terms, result.metrics])


def oracle(logits, boxes, targets, chosen, kind):
    """One layer, with one-hot targets and torchvision's losses. Three terms, then two metrics."""
    image, group, target = (chosen >= 0).nonzero().unbind(1)
    query = chosen[image, group, target] + group * (logits.shape[1] // chosen.shape[1])
    labels, source, truth = targets.labels[image, target], boxes[image, query], targets.coords[image, target].double()
    corners = [box_convert(box, "cxcywh", "xyxy") for box in (source, truth)]
    num_boxes = max(targets.counts.sum().item() * chosen.shape[1], 1)
    one_hot, iou, p = torch.zeros_like(logits), torch.zeros_like(logits), logits.sigmoid()
    one_hot[image, query, labels], iou[image, query, labels] = 1, box_iou(*corners).diag().detach()
    objects = (p.amax(-1) > 0.5).sum(1)
    if kind in KINDS[:2]:
        classes = torch.where(one_hot.any(-1), one_hot.argmax(-1), logits.shape[-1] - 1)
        weight = logits.new_tensor([1] * (logits.shape[-1] - 1) + [0.1])
        loss = F.cross_entropy(logits.mT, classes, weight)
        if kind == "softmax_focal":
            right = logits.softmax(-1).gather(-1, classes[..., None])[..., 0]
            loss = (F.cross_entropy(logits.mT, classes, weight, reduction="none") * (1 - right) ** 2).mean()
        objects = (logits.argmax(-1) != logits.shape[-1] - 1).sum(1)
    elif kind == "focal":
        loss = sigmoid_focal_loss(logits, one_hot, reduction="sum") / num_boxes
    elif kind == "varifocal":
        loss = (
            F.binary_cross_entropy_with_logits(
                logits, iou, 0.75 * p.detach() ** 2 * (1 - one_hot) + iou, reduction="sum"
            )
            / num_boxes
        )
    elif kind == "varifocal_undetached":
        weight = 0.75 * p**2 * (1 - one_hot) + iou
        loss = (F.binary_cross_entropy_with_logits(logits, iou, reduction="none") * weight).sum() / num_boxes
    elif kind == "mal":
        weight = p.detach() ** 1.5 * (1 - one_hot) + one_hot
        loss = F.binary_cross_entropy_with_logits(logits, iou**1.5, weight, reduction="sum") / num_boxes
    else:
        goal = (p.detach() ** 0.25 * iou**0.75).clamp(min=0.01) * one_hot
        loss = -(goal * p.log() + torch.where(one_hot > 0, 1 - goal, p**2) * (1 - p).log()).sum() / num_boxes
    wrong = 100 - 100 * (logits[image, query].argmax(-1) == labels).sum() / max(len(labels), 1)
    box_terms = (source - truth).abs().sum() / num_boxes, generalized_box_iou_loss(*corners, "sum", eps=0) / num_boxes
    return torch.stack([loss, *box_terms, wrong.double(), (objects - targets.counts).abs().double().mean()])


@pytest.mark.sanitize
@every_backend
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(st.lists(st.integers(0, 40), min_size=1, max_size=3), st.integers(1, 45), st.integers(2, 70), st.integers(1, 2))
def test_matches_one_hot_formulas(backend, kind, counts, group_size, classes, groups):
    logits, boxes, targets, chosen = problem(counts, group_size, classes, groups)

    def expected(logits, boxes):
        return torch.stack([oracle(a, b, targets, c, kind) for a, b, c in zip(logits, boxes, chosen, strict=True)], 1)

    with fastdetr.backend(backend):
        actual = with_gradients(
            lambda *inputs: all_values(ops.set_loss(*inputs, targets, chosen, class_loss=kind)), (logits, boxes)
        )
    assert_all_close(actual, with_gradients(expected, (logits.double(), boxes.double())), atol=2e-5, rtol=2e-4)


@every_backend
@pytest.mark.parametrize("kind", KINDS[:3])
def test_logits_too_far_apart_for_fp32_probabilities(backend, kind):
    logits, boxes, targets, chosen = problem([4, 2], 6, 5, layers=1)
    with fastdetr.backend(backend):
        actual = with_gradients(
            lambda x: all_values(ops.set_loss(x, boxes, targets, chosen, class_loss=kind))[:, 0], [40 * logits]
        )
    expected = with_gradients(
        lambda x: oracle(x[0], boxes[0].double(), targets, chosen[0], kind), [40 * logits.double()]
    )
    assert_all_close(actual, expected, atol=2e-5, rtol=2e-4)


def both(logits, boxes, targets, chosen, **options):
    for backend in ("fused", "reference"):
        with fastdetr.backend(backend):
            yield with_gradients(
                lambda *inputs: ops.set_loss(*inputs, targets, chosen, **options).terms, (logits, boxes)
            )


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
def test_lines_weights_and_normaliser_agree_with_the_reference(dtype):
    logits, coords, targets, chosen = problem([3, 0, 5] * 3, 9, 4)
    options = dict(giou=False, num_boxes=3.5, class_weight=torch.rand(4) + 0.1)
    fused, reference = both(logits.to(dtype), coords.to(dtype), targets, chosen[:, :, 0], **options)
    assert fused[0].dtype == torch.float32 and not fused[0][2].any()
    for ours, theirs in zip(fused, reference, strict=True):
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("box", [[0.5, 0.5, 0, 0], [0.5, 0.5, 0, 0.25], [0.5, 0.5, 0.25, 0.25]])
def test_identical_boxes_even_empty_ones_give_finite_equal_results(box):
    logits, boxes, targets, chosen = problem([1], 2, 3)
    boxes[:], targets.coords[0, 0] = torch.tensor(box), torch.tensor(box)
    fused, reference = both(logits, boxes, targets, chosen, class_loss="iou_bce")
    assert all(tensor.isfinite().all() for tensor in fused)
    assert_all_close(fused, reference)


@every_backend
def test_iou_eps_and_negative_sizes(backend):
    logits, boxes, targets, chosen = problem([6], 6, 3, layers=1)
    boxes[..., :2, 2] *= -1

    def expected(boxes):
        paired = boxes[0, 0, chosen[0, 0, 0, :6]]
        paired = torch.cat([paired[:, :2], paired[:, 2:].clamp(min=0)], 1)
        corners = [box_convert(box, "cxcywh", "xyxy") for box in (paired, targets.coords[0, :6])]
        return generalized_box_iou_loss(*corners, "mean", eps=0.01)[None]

    chosen[0, 0, 0, :6] = torch.arange(6)
    with fastdetr.backend(backend):
        actual = with_gradients(lambda x: ops.set_loss(logits, x, targets, chosen, iou_eps=0.01).loss_giou, [boxes])
    assert_all_close(actual, with_gradients(expected, [boxes]), atol=1e-5, rtol=1e-4)


def test_repeated_runs_give_the_same_bits():
    inputs = problem([7, 2], 70, 20)
    assert_all_close(next(both(*inputs)), next(both(*inputs)), atol=0, rtol=0)


def test_a_failed_problem_spoils_its_layer_alone():
    inputs = problem([2, 2], 5, 3)
    for terms, grad_logits, grad_boxes in both(*inputs, status=torch.tensor([[0, 0], [0, 2]], device=DEVICE).int()):
        assert terms[:, 0].isfinite().all() and grad_logits[0].isfinite().all() and grad_boxes[0].isfinite().all()
        assert terms[:, 1].isnan().all() and grad_logits[1].isnan().all() and grad_boxes[1].isnan().all()


@every_backend
def test_an_empty_batch_costs_nothing(backend):
    logits, boxes = torch.zeros(0, 5, 4, device=DEVICE), random_boxes(0, 5)
    with fastdetr.backend(backend):
        result = ops.set_loss(logits, boxes, Targets.from_list([]).to(DEVICE), torch.zeros(0, 0, dtype=torch.long))
    assert result.terms.tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("field", "index", "value", "cause"),
    [
        ("labels", (1, 1), 2, "label is out of range"),
        ("labels", (1, 1), -1, "label is out of range"),
        ("coords", (1, 1, 2), -0.1, "negative size"),
        ("coords", (1, 1, 0), 240.0, "outside [-1, 2]"),
        ("coords", (1, 1, 0), torch.nan, "NaN"),
        ("counts", 1, 9, "beyond the capacity"),
    ],
)
def test_the_kernel_gives_nan_for_invalid_targets_and_prints_why(capfd, field, index, value, cause):
    logits, boxes, targets, chosen = problem([1, 2], 5, 3)
    getattr(targets, field)[index] = value
    weight = torch.ones(3, device=DEVICE)
    inputs = Inputs(
        logits, boxes, *targets.tensors(), chosen, None, weight[0], weight, None, None, "cross_entropy", 0, 0, True, 0
    )
    assert OP.reference(inputs)[0].isnan().all()
    terms, _ = OP.kernel(inputs)
    assert terms.isnan().all()
    if DEVICE.type == "cpu":  # a GPU's output waits in C's buffer
        assert cause in capfd.readouterr().out


@every_backend
@pytest.mark.parametrize(
    ("query", "message"), [(5, r"query 5 is outside 0\.\.4"), (3, "query 3 is paired with several")]
)
def test_a_pair_that_cannot_be_is_never_ignored(backend, query, message):
    logits, boxes, targets, _ = problem([2], 5, 3, layers=1)
    chosen = torch.tensor([[[3, query, -1, -1]]], device=DEVICE)
    with fastdetr.backend(backend):
        if DEVICE.type == "cuda":
            assert ops.set_loss(logits, boxes, targets, chosen).terms.isnan().all()
            return
        with pytest.raises(ValueError, match=message):
            ops.set_loss(logits, boxes, targets, chosen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(class_loss="focal", class_weight=torch.ones(3)), "class_weight is for the softmax losses"),
        (dict(class_targets=torch.ones(3)), "class_targets is for the sigmoid losses"),
        (dict(class_loss="focal", alpha=-1), "alpha within"),
        (dict(class_loss="varifocal", giou=False), "needs each pair's IoU"),
        (dict(pair_weights=torch.ones(3, requires_grad=True)), "detach it"),
        (dict(pair_weights=torch.ones(7)), "must broadcast"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ops.set_loss(*problem([1], 5, 3), **options)


@every_backend
@pytest.mark.parametrize("kind", ["focal", "varifocal"])
def test_pair_weights_and_soft_targets(backend, kind):
    logits, boxes, targets, chosen = problem([4, 0, 2], 6, 5, layers=1)
    weights, soft = torch.rand(2, *chosen.shape, device=DEVICE).masked_fill(chosen < 0, torch.nan)
    where = _, image, _, target = (chosen >= 0).nonzero().unbind(1)

    def expected(logits, boxes):
        goal = torch.zeros_like(logits[0])
        goal[image, chosen[where], targets.labels[image, target]] = soft[where]
        class_loss = sigmoid_focal_loss(logits[0], goal, reduction="sum")
        if kind == "varifocal":
            weight = torch.where(goal > 0, goal, 0.75 * logits[0].detach().sigmoid() ** 2)
            class_loss = F.binary_cross_entropy_with_logits(logits[0], goal, weight, reduction="sum")
        pair = boxes[0, image, chosen[where]], targets.coords[image, target]
        giou = generalized_box_iou_loss(*(box_convert(box, "cxcywh", "xyxy") for box in pair), eps=0)
        l1 = (pair[0] - pair[1]).abs().sum(1)
        return torch.stack([class_loss, l1 @ weights[where], giou @ weights[where]])[:, None] / 6

    def actual(*inputs):
        return ops.set_loss(*inputs, targets, chosen, class_loss=kind, pair_weights=weights, class_targets=soft).terms

    with fastdetr.backend(backend):
        results = [with_gradients(function, (logits, boxes)) for function in (actual, expected)]
    assert_all_close(*results, atol=2e-5, rtol=2e-4)


def test_per_pair_values_are_each_pairs_own_and_differentiable():
    logits, boxes, targets, chosen = problem([4, 0, 9], 6, 5, groups=2)
    result = ops.set_loss(logits, boxes.requires_grad_(), targets, chosen, num_boxes=1, per_pair=True)
    where = layer, image, group, target = (chosen >= 0).nonzero().unbind(1)
    query = chosen[where] + 6 * group
    pair = [box_convert(box, "cxcywh", "xyxy") for box in (boxes[layer, image, query], targets.coords[image, target])]
    assert torch.equal(result.pairs.matched, chosen >= 0)
    torch.testing.assert_close(result.pairs.iou[where], box_iou(*pair).diag())
    class_loss = F.cross_entropy(logits[layer, image, query], targets.labels[image, target], reduction="none")
    torch.testing.assert_close(result.pairs.class_loss[where], class_loss)
    for own, summed in ((result.pairs.l1, result.loss_bbox), (result.pairs.giou_loss, result.loss_giou)):
        torch.testing.assert_close(own.sum((1, 2, 3)), summed)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), boxes, retain_graph=True) for x in (own, summed)))
