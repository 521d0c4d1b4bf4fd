import math

import pytest
import torch
import torch.distributed as dist
from helpers import DEVICE, as_outputs, detr_criterion, random_boxes, random_targets, tiny_model

import fastdetr
from fastdetr import HungarianMatcher, SetCriterion, Targets

every_backend = pytest.mark.parametrize("backend", ["fused", "reference", "auto"])


def predictions(batch, queries=12, classes=6, layers=2):
    logits = torch.randn(layers, batch, queries, classes, device=DEVICE)
    return logits.requires_grad_(), random_boxes(layers, batch, queries).requires_grad_()


def for_transformers(logits, boxes, targets):
    *earlier, last = [{"logits": a, "pred_boxes": b} for a, b in zip(logits, boxes, strict=True)]
    return {**last, "auxiliary_outputs": earlier}, [{"class_labels": t["labels"], "boxes": t["boxes"]} for t in targets]


@every_backend
@pytest.mark.parametrize("counts", [[3, 0, 5], [0, 0], [30]], ids=["ragged", "no targets", "more targets than queries"])
@pytest.mark.parametrize("family", ["detr", "deformable", "lw"])
def test_matches_transformers(backend, family, counts):
    from transformers.loss import loss_deformable_detr, loss_for_object_detection, loss_lw_detr

    names = ["labels", "boxes", "cardinality"]
    if family == "detr":
        ours = detr_criterion(5, 2)
        theirs = loss_for_object_detection.ImageLoss(loss_for_object_detection.HungarianMatcher(1, 5, 2), 5, 0.1, names)
    elif family == "deformable":
        ours = detr_criterion(
            6, 2, matcher=HungarianMatcher(2, 5, 2, class_cost="focal", algorithm="auction"), class_loss="focal"
        )
        theirs = loss_deformable_detr.DeformableDetrImageLoss(
            loss_deformable_detr.DeformableDetrHungarianMatcher(2, 5, 2), 6, 0.25, names
        )
    else:
        ours = detr_criterion(
            6, 2, matcher=HungarianMatcher(2, 5, 2, class_cost="focal", groups=3), class_loss="iou_bce"
        )
        theirs = loss_lw_detr.LwDetrImageLoss(loss_lw_detr.LwDetrHungarianMatcher(2, 5, 2), 6, 0.25, names, 3)
    inputs, targets = predictions(len(counts)), random_targets(counts, 5)
    with fastdetr.backend(backend):
        actual = ours(as_outputs(*inputs), targets)
    expected = theirs.to(DEVICE)(*for_transformers(*inputs, targets))
    assert actual.keys() - expected.keys() == {"class_error"}
    torch.testing.assert_close({name: actual[name] for name in expected}, expected)
    their_total = sum(expected[name] * weight for name, weight in ours.weight_dict.items())
    torch.testing.assert_close(
        torch.autograd.grad(ours.total(actual), inputs), torch.autograd.grad(their_total, inputs), atol=2e-5, rtol=1e-4
    )


def test_the_matcher_gives_scipys_pairs_sorted_by_query():
    from transformers.loss.loss_for_object_detection import HungarianMatcher as Theirs

    inputs, targets = predictions(3), random_targets([4, 0, 20], 5)
    expected = Theirs(1, 5, 2)(*for_transformers(*inputs, targets))
    for given in (targets, Targets.from_list(targets, capacity=33)):
        actual = HungarianMatcher(1, 5, 2)(as_outputs(*inputs), given)
        torch.testing.assert_close(actual, expected, check_device=False)
        assert actual[0][0].device == inputs[0].device


@every_backend
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("spoilt", [0, 1], ids=["logit", "box"])
@pytest.mark.parametrize("image", [0, 1], ids=["with targets", "without"])
def test_one_non_finite_prediction_gives_nan_and_pairs_in_range(backend, value, spoilt, image):
    inputs, targets = predictions(2, layers=1), random_targets([3, 0], 5)
    inputs[spoilt].data[0, image, 7, 2] = value
    criterion = detr_criterion(5, 1, matcher=HungarianMatcher(1, 5, 2, groups=2))
    with fastdetr.backend(backend):
        (queries, matched), _ = criterion.matcher(as_outputs(*inputs), targets)
        losses = criterion(as_outputs(*inputs), targets)
    assert len(set(queries.tolist()) & set(range(12))) == 6 and sorted(matched.tolist()) == [0, 0, 1, 1, 2, 2]
    assert 7 in queries or image == 1 or not math.isnan(value)  # a user's own loss on these pairs is NaN too
    assert all(losses[name].isnan() for name in criterion.weight_dict)
    assert all(grad.isnan().all() for grad in torch.autograd.grad(criterion.total(losses), inputs))


@every_backend
def test_every_parameter_gets_a_gradient_without_targets(backend):
    model, criterion = tiny_model().to(DEVICE), detr_criterion(3, 2)
    outputs = model(torch.randn(1, 3, 64, 64, device=DEVICE))
    with fastdetr.backend(backend):
        losses = criterion(outputs, [{"labels": torch.tensor([]), "boxes": torch.tensor([])}])
    criterion.total(losses).backward()
    assert losses["loss_bbox"] == losses["loss_giou"] == 0
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("boxes", [0.5, 0.5, -0.1, 0.2], r"box \[0.5, 0.5, -0.1, 0.2\] has a negative width"),
        ("boxes", [320, 240, 50, 60], r"coordinates \[320, 240, 50, 60\] are not within"),
        ("boxes", [0.5, torch.nan, 0.1, 0.2], r"coordinates \[0.5, nan"),
        ("labels", -1, r"label -1 is outside 0\.\.4"),
        ("labels", 5, r"label 5 is outside 0\.\.4"),
    ],
)
def test_invalid_targets_name_the_image_object_and_value(field, value, message):
    targets, criterion, outputs = (
        random_targets([2, 3], 5, device="cpu"),
        detr_criterion(5, 2),
        as_outputs(*predictions(2)),
    )
    targets[1][field][2] = torch.tensor(value)
    for check in (criterion, criterion.matcher):
        with pytest.raises(ValueError, match="image 1, object 2: " + message):
            check(outputs, targets)
    if DEVICE.type == "cuda":
        assert criterion.total(criterion(outputs, Targets.from_list(targets).to(DEVICE))).isnan()
    with pytest.raises(ValueError, match="image 1, object 2: " + message):
        criterion.check()


def test_targets_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="image 1 has 5 objects; capacity is 4"):
        Targets.from_list(random_targets([2, 5], 3), capacity=4)
    with pytest.raises(ValueError, match=r"image 0: labels and boxes must have shapes"):
        Targets.from_list([{"labels": torch.zeros(2).long(), "boxes": torch.zeros(3, 4)}])


@pytest.mark.parametrize("class_loss", ["cross_entropy", "varifocal"])
@pytest.mark.parametrize("method", ["loss_labels", "loss_boxes", "get_loss"])
@pytest.mark.parametrize("on_instance", [False, True])
def test_an_overridden_method_is_used(method, on_instance, class_loss):
    def doubled(self, *args, **options):
        return {name: 2 * value for name, value in getattr(SetCriterion, method)(self, *args, **options).items()}

    classes = 5 + (class_loss == "varifocal")
    criterion = detr_criterion(
        classes,
        2,
        SetCriterion if on_instance else type("Custom", (SetCriterion,), {method: doubled}),
        class_loss=class_loss,
    )
    if on_instance:
        setattr(criterion, method, doubled.__get__(criterion))
    outputs, targets = as_outputs(*predictions(2)), Targets.from_list(random_targets([3, 1], 5))
    changed = {"loss_labels": ("loss_ce", "class_error"), "loss_boxes": ("loss_bbox", "loss_giou"), "get_loss": ""}[
        method
    ]
    stock = detr_criterion(classes, 2, class_loss=class_loss)(outputs, targets)
    torch.testing.assert_close(
        criterion(outputs, targets), {name: value * (1 + name.startswith(changed)) for name, value in stock.items()}
    )


def test_a_custom_matcher_is_used_even_if_it_is_one_to_many():
    class FirstTwoQueries(HungarianMatcher):
        def forward(self, outputs, targets):
            return [(torch.tensor([0, 1]), torch.tensor([0, 0]))]

    (logits, boxes), targets = predictions(1), random_targets([1], 5)
    losses = detr_criterion(5, 2, matcher=FirstTwoQueries())(as_outputs(logits, boxes), targets)
    torch.testing.assert_close(losses["loss_bbox_0"], (boxes[0, 0, :2] - targets[0]["boxes"]).abs().sum())


def test_a_matcher_that_only_changes_its_cost_is_used():
    class ByBoxesAlone(HungarianMatcher):
        def cost(self, logits, *rest):
            return super().cost(torch.zeros_like(logits), *rest)

    outputs, targets = as_outputs(*predictions(2)), random_targets([3, 4], 5)
    custom, plain = (detr_criterion(5, 2, matcher=own) for own in (ByBoxesAlone(99, 5, 2), HungarianMatcher(0, 5, 2)))
    torch.testing.assert_close(custom(outputs, targets), plain(outputs, targets))


def test_edited_class_weights_and_loss_weights_are_used():
    (logits, boxes), criterion = predictions(1, layers=1), detr_criterion(5, 1)
    targets = random_targets([2], 5)
    criterion.empty_weight[:5] = 0
    criterion.weight_dict["loss_giou"], criterion.weight_dict["mine"] = 0, 3
    losses = criterion(as_outputs(logits, boxes), targets) | {"mine": logits.new_ones(1)}
    unmatched = sorted(set(range(12)) - set(criterion.matcher(as_outputs(logits, boxes), targets)[0][0].tolist()))
    torch.testing.assert_close(
        criterion.total(losses), -logits[0, 0, unmatched].log_softmax(1)[:, -1].mean() + 5 * losses["loss_bbox"] + 3
    )


@every_backend
def test_losses_may_be_scaled_in_place_or_replaced_before_the_total(backend):
    inputs, criterion, targets = predictions(2), detr_criterion(5, 2), random_targets([3, 1], 5)
    with fastdetr.backend(backend):
        plain, scaled, replaced = [criterion(as_outputs(*inputs), targets) for _ in range(3)]
    expected = sum(plain[name] * weight for name, weight in criterion.weight_dict.items()) + 2 * plain["loss_ce"]
    scaled["loss_ce"] *= 3
    replaced["loss_ce"] = 3 * replaced["loss_ce"]
    gradients = torch.autograd.grad(expected, inputs)
    for losses in (scaled, replaced):
        total = criterion.total(losses)
        torch.testing.assert_close((total, *torch.autograd.grad(total, inputs)), (expected, *gradients))


def test_losses_are_fp32_under_autocast():
    (logits, boxes), criterion, targets = predictions(2), detr_criterion(5, 2), random_targets([3, 1], 5)
    logits, boxes = logits.bfloat16(), boxes.bfloat16()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        total = criterion.total(criterion(as_outputs(logits, boxes), targets))
    torch.testing.assert_close(total, criterion.total(criterion(as_outputs(logits.float(), boxes.float()), targets)))


def one_rank(rank, store):
    inputs, targets = predictions(1), random_targets([6 * rank], 5)
    alone = detr_criterion(5, 2)(as_outputs(*inputs), targets)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    together = detr_criterion(5, 2)(as_outputs(*inputs), targets)
    torch.testing.assert_close(together["loss_bbox"], 2 * alone["loss_bbox"])
    dist.destroy_process_group()


def test_the_number_of_targets_is_averaged_over_ranks_even_if_one_has_none(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)


@pytest.mark.gpu
def test_it_replays_in_a_cuda_graph_on_another_stream_and_gpu():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    criterion, (logits, boxes) = detr_criterion(5, 2).to(device), (t.detach().to(device) for t in predictions(2))
    static, later = (Targets.from_list(random_targets(n, 5), capacity=8).to(device) for n in ([1, 2], [8, 0]))

    def total(targets):
        return criterion.total(criterion(as_outputs(logits, boxes), targets))

    expected, graph = total(later), torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        replayed = total(static)
    torch._foreach_copy_(static.tensors(), later.tensors())
    graph.replay()
    assert replayed == expected


def test_a_learned_weight_in_the_total_gets_its_gradient():
    criterion = detr_criterion(5, 2)
    weight = criterion.weight_dict["loss_bbox"] = torch.nn.Parameter(torch.tensor([5.0], device=DEVICE))
    losses = criterion(as_outputs(*predictions(1)), random_targets([3], 5))
    criterion.total(losses).backward()
    torch.testing.assert_close(weight.grad[0], losses["loss_bbox"])


def test_a_forward_replaced_on_the_matchers_class_is_called(monkeypatch):
    no_pairs = torch.zeros(2, 0, dtype=torch.int64, device=DEVICE).unbind()
    monkeypatch.setattr(HungarianMatcher, "forward", lambda *_: [no_pairs])
    assert detr_criterion(5, 2)(as_outputs(*predictions(1)), random_targets([3], 5))["loss_bbox"] == 0


def test_a_subclass_may_have_its_own_loss_named_local():
    class Local(SetCriterion):
        def loss_local(self, outputs, targets, indices, num_boxes):
            return {"loss_local": outputs["pred_boxes"].sum()}

    criterion = Local(5, HungarianMatcher(), {}, 0.1, ["labels", "local"])
    assert "loss_local_0" in criterion(as_outputs(*predictions(1)), random_targets([3], 5))


def test_another_class_loss_named_later_is_refused():
    criterion = SetCriterion(6, HungarianMatcher(class_cost="focal"), {}, 0.1, ["focal", "boxes"])
    criterion.losses = ["vfl", "boxes"]
    with pytest.raises(ValueError, match="built for focal"):
        criterion(as_outputs(*predictions(1)), random_targets([3], 5))


def test_arguments_that_an_op_would_have_to_ignore_are_refused():
    logits, boxes = predictions(1)
    targets = Targets.from_list(random_targets([3], 5))
    cost = fastdetr.ops.match_cost(logits[0], boxes[0], targets)
    assignment = fastdetr.ops.linear_assignment(cost, targets.counts)
    with pytest.raises(ValueError, match="counts must be within"):
        fastdetr.ops.index_pairs(assignment, cost, [4])
    learned = torch.ones(6, requires_grad=True)
    with pytest.raises(ValueError, match="class_weight gets no gradient"):
        fastdetr.ops.set_loss(logits[0], boxes[0], targets, assignment.query_of_target, class_weight=learned)


@every_backend
@pytest.mark.parametrize("value", [-0.5, 1.5])
def test_a_class_target_out_of_range_is_never_a_finite_loss(backend, value):
    logits, boxes = predictions(2)
    targets = Targets.from_list(random_targets([2, 1], 5))
    pairs = torch.arange(2, device=DEVICE).expand(2, 2)

    def loss(*class_targets):
        soft = torch.tensor(class_targets)
        with fastdetr.backend(backend):
            return fastdetr.ops.set_loss(logits[0], boxes[0], targets, pairs, class_loss="mal", class_targets=soft)

    assert loss([1, 0.5], [0, value]).loss_ce.isfinite()  # it lies in the padding
    try:
        assert loss([1, value], [0, 0]).loss_ce.isnan()
    except ValueError as error:
        assert f"within [0, 1], got {value}" in str(error)
