"""`patch` gives the user's own result for edited code, whether the edit came before it or after."""

import copy
import importlib.util
import inspect
import logging
import sys
import warnings

import pytest
import torch
from helpers import DEVICE, as_outputs, random_boxes, random_targets

import fastdetr
from fastdetr.bench import plain_loss
from fastdetr.integrations.machinery.known_code import KNOWN, KnownCode
from fastdetr.integrations.machinery.replacement import child_edit

L1 = "(boxes - truth).abs().sum() / num_boxes"
# Each is a line of the source, what it becomes, and the function that holds it.
EDITS = {
    "small objects weigh more": (
        L1,
        "((boxes - truth).abs() * (1 + (truth[:, 2:3] < 0.1))).sum() / num_boxes",
        "loss_boxes",
    ),
    "a clipped L1": (L1, "(boxes - truth).abs().clamp(max=0.1).sum() / num_boxes", "loss_boxes"),
    "a term from epoch 10": (L1, f"{L1} + (getattr(self, 'epoch', 0) >= 10) * boxes.sum()", "loss_boxes"),
    "label smoothing": (
        "classes, self.empty_weight)",
        "classes, self.empty_weight, label_smoothing=0.1)",
        "loss_labels",
    ),
    "a clipped cost": ("coords, truth, p=1\n        )", "coords, truth, p=1\n        ).clamp(max=0.05)", "forward"),
    "another helper": ("return generalized_box_iou(", "return 0.5 * generalized_box_iou(", "_pairwise_giou"),
}


@pytest.fixture
def fork(tmp_path, monkeypatch):
    """Imports a copy of the plain loss with one piece of text replaced."""

    def load(before, after):
        source = inspect.getsource(plain_loss)
        assert source.count(before) == 1
        path = tmp_path / "forked_loss.py"
        path.write_text(source.replace(before, after))
        spec = importlib.util.spec_from_file_location("forked_loss", path)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "forked_loss", module)
        spec.loader.exec_module(module)
        return module

    return load


def criterion_of(module):
    return module.SetCriterion(3, module.HungarianMatcher(), {}, 0.1, ["labels", "boxes", "cardinality"]).to(DEVICE)


def losses_and_gradients(criterion):
    torch.manual_seed(0)
    logits = torch.randn(2, 2, 300, 4, device=DEVICE, requires_grad=True)
    boxes = random_boxes(2, 2, 300).requires_grad_()
    losses = criterion(as_outputs(logits, boxes), random_targets([40, 3], 3))
    total = sum(value for value in losses.values() if value.requires_grad)
    return losses, torch.autograd.grad(total, [logits, boxes], allow_unused=True, materialize_grads=True)


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_named_and_kept(fork, edit):
    before, after, function = EDITS[edit]
    criterion = criterion_of(fork(before, after))
    patched = fastdetr.patch(copy.deepcopy(criterion))
    assert f"its {function} is edited" in "\n".join(patched.patch_report)
    criterion.epoch = patched.epoch = 10
    expected = losses_and_gradients(criterion)
    torch.testing.assert_close(losses_and_gradients(patched), expected)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(losses_and_gradients(criterion_of(plain_loss)), expected)


def test_a_comment_is_no_edit(fork):
    criterion = criterion_of(fork('    key = "boxes"\n', '    """Matches."""\n\n    key = "boxes"  # or lines\n'))
    assert "fused loss" in fastdetr.patch(criterion).patch_report[0]


def halve(function):
    return lambda *arguments: 0.5 * function(*arguments)


LATER_EDITS = {
    "class weight": lambda criterion, _: criterion.empty_weight[0].fill_(3),
    "cost weight": lambda criterion, _: setattr(criterion.matcher, "cost_class", 50),
    "instance's method": lambda criterion, _: setattr(criterion, "loss_boxes", lambda *_: {}),
    "class's method": lambda _, module: setattr(module.SetCriterion, "loss_boxes", lambda *_: {}),
    "matcher's method": lambda _, module: setattr(module.HungarianMatcher, "class_cost", lambda _, logits: logits),
    "helper": lambda _, module: setattr(module, "_pairwise_giou", halve(plain_loss._pairwise_giou)),
    "hook": lambda criterion, _: criterion.matcher.register_forward_hook(
        lambda _, __, pairs: [(queries.flip(0), matched) for queries, matched in pairs]
    ),
}


@pytest.mark.parametrize("edit", LATER_EDITS)
def test_an_edit_after_patching_is_kept(fork, edit):
    module = fork(L1, L1)
    criterion = criterion_of(module)
    patched = fastdetr.patch(criterion_of(module))
    unedited = losses_and_gradients(patched)
    LATER_EDITS[edit](criterion, module)
    LATER_EDITS[edit](patched, module)
    expected = losses_and_gradients(criterion)
    torch.testing.assert_close(losses_and_gradients(patched), expected)
    with pytest.raises((AssertionError, KeyError)):
        torch.testing.assert_close(unedited, expected)


def test_a_fallback_is_said_once(fork, caplog):
    patched = fastdetr.patch(criterion_of(fork(L1, L1)))
    patched.loss_cardinality = lambda *_: {}
    with caplog.at_level(logging.WARNING, logger="fastdetr"):
        losses_and_gradients(patched)
        losses_and_gradients(patched)
    assert caplog.text.count("its loss_cardinality has been replaced") == 1


def test_the_reference_backend_runs_the_hosts_code():
    criterion = criterion_of(plain_loss)
    patched = fastdetr.patch(copy.deepcopy(criterion))
    assert "fused loss" in patched.patch_report[0]
    with fastdetr.backend("reference"):
        torch.testing.assert_close(losses_and_gradients(patched), losses_and_gradients(criterion), atol=0, rtol=0)


def test_a_nan_box_under_a_patched_matcher_is_never_a_finite_loss():
    criterion = criterion_of(plain_loss)
    fastdetr.patch(criterion.matcher)
    boxes = random_boxes(1, 1, 9)
    boxes[0, 0, 8] = torch.nan
    outputs = as_outputs(torch.randn(1, 1, 9, 4, device=DEVICE), boxes)
    try:
        losses = criterion(outputs, random_targets([2], 3))
    except ValueError as error:
        assert "NaN" in str(error)
    else:
        assert losses["loss_bbox"].isnan()


def class_without_a_file(criterion):
    namespace = {"Base": type(criterion)}
    exec("class Edited(Base):\n def loss_boxes(self, *arguments): return {}", namespace)
    criterion.__class__ = namespace["Edited"]


def one_method_in_place_of_another(criterion):
    class Edited(type(criterion)):
        loss_boxes = type(criterion).loss_cardinality

    criterion.__class__ = Edited


def matcher_with_its_own_call(criterion):
    class Edited(type(criterion.matcher)):
        def __call__(self, outputs, targets):
            return [(queries.flip(0), matched) for queries, matched in self.forward(outputs, targets)]

    criterion.matcher.__class__ = Edited


@pytest.mark.parametrize("before", [True, False], ids=["before patch", "after patch"])
@pytest.mark.parametrize("edit", [class_without_a_file, one_method_in_place_of_another, matcher_with_its_own_call])
def test_a_subclass_is_kept(edit, before):
    criterion = criterion_of(plain_loss)
    edit(criterion)
    patched = criterion_of(plain_loss) if before else fastdetr.patch(criterion_of(plain_loss))
    edit(patched)
    if before:
        assert "fused loss" not in "".join(fastdetr.patch(patched).patch_report)
    torch.testing.assert_close(losses_and_gradients(patched), losses_and_gradients(criterion))


def test_the_report_names_a_forward_on_the_instance():
    criterion = criterion_of(plain_loss)
    criterion.forward = lambda outputs, targets: {}
    assert "left 1 SetCriterion (loss): its forward has been replaced" in fastdetr.patch(criterion).patch_report


def test_targets_that_need_a_gradient_get_the_hosts():
    outputs = as_outputs(torch.randn(2, 1, 9, 4, device=DEVICE), random_boxes(2, 1, 9).requires_grad_())
    targets = random_targets([3], 3)
    teacher_boxes = targets[0]["boxes"].requires_grad_()
    ours = fastdetr.SetCriterion(3, fastdetr.HungarianMatcher(1, 5, 2), {}, 0.1, ["labels", "boxes"]).to(DEVICE)
    expected, *actual = [
        torch.autograd.grad(criterion(outputs, targets)["loss_giou"], teacher_boxes)
        for criterion in (criterion_of(plain_loss), fastdetr.patch(criterion_of(plain_loss)), ours)
    ]
    torch.testing.assert_close(actual, [expected] * 2)


def test_a_cost_weight_for_each_target_is_kept():
    criterion = criterion_of(plain_loss)
    patched = fastdetr.patch(copy.deepcopy(criterion))
    criterion.matcher.cost_class = patched.matcher.cost_class = 9 * torch.rand(43, device=DEVICE)
    torch.testing.assert_close(losses_and_gradients(patched), losses_and_gradients(criterion))


def test_a_child_of_an_untried_release_is_not_bypassed(monkeypatch):
    known = KNOWN["detr/DETR matcher"]
    monkeypatch.setattr(known, "versions", [])
    monkeypatch.setattr(known, "_verdicts", {})
    monkeypatch.setattr(KnownCode, "_is_unrecorded_release", lambda *_: True)
    matcher = plain_loss.HungarianMatcher()
    assert "not been checked" in child_edit("matcher", matcher, known)
    known.require(matcher, trial=lambda: None)
    assert child_edit("matcher", matcher, known) is None


def test_a_scripted_child_is_left_alone():
    with warnings.catch_warnings(action="ignore"):
        scripted = torch.jit.script(torch.nn.Linear(2, 2))
    model = fastdetr.patch(torch.nn.ModuleList([scripted, torch.nn.MultiheadAttention(8, 2)]))
    assert model.patch_report == ["replaced 1 MultiheadAttention (attention): fused attention"]
