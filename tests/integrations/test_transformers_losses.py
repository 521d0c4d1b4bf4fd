"""transformers' loss functions, patched and not, on the same inputs."""

import copy
import functools
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from helpers import DEVICE
from loss_cases import (
    FAMILIES,
    HeadlessForObjectDetection,
    config_of,
    loss_arguments,
    loss_function,
    losses_and_gradients,
    patched_loss,
)
from transformers.loss import loss_d_fine, loss_rt_detr, loss_utils

import fastdetr
from fastdetr.integrations.criteria import transformers_criteria
from fastdetr.integrations.machinery import known_code

TOLERANCE = dict(atol=1e-5, rtol=1e-4)


@pytest.fixture(autouse=True)
def ties_in_order(monkeypatch):
    """Their union matching leaves ties to an unstable sort."""
    monkeypatch.setattr(torch, "argsort", StableSort(torch.argsort))


class StableSort:
    __name__ = "argsort"
    __module__ = "torch"

    def __init__(self, argsort):
        self.argsort = argsort

    def __call__(self, values, descending=False):
        return self.argsort(values, descending=descending, stable=True)


def assert_same_result(family, counts, config=None, expected_report="fused loss"):
    config = config or config_of(family)
    ours, report = patched_loss(family, config)
    assert expected_report in report
    case = loss_arguments(family, config, counts)
    expected = losses_and_gradients(loss_function(family), *case)
    torch.testing.assert_close(losses_and_gradients(ours, *case), expected, **TOLERANCE)


@pytest.mark.parametrize("counts", [(3, 0, 7), (0, 0), (15, 2)], ids=["one empty", "all empty", "crowded"])
@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_are_the_hosts(family, counts):
    assert_same_result(family, counts)


def test_deim_v2_through_the_kernels_and_without_union_matching():
    with fastdetr.backend("fused"):
        assert_same_result("Deimv2", (3, 1))
    assert_same_result("Deimv2", (3, 1), config_of("Deimv2", use_dense_one_to_one=False, mal_alpha=0.5))


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_predictions_give_the_fp32_loss_of_the_same_values(family):
    config = config_of(family)
    arguments, _ = loss_arguments(family, config, (4, 1), dtype=torch.bfloat16)
    widened = {name: value.float() if torch.is_tensor(value) else value for name, value in arguments.items()}
    with torch.autocast(DEVICE.type, torch.bfloat16):
        actual = patched_loss(family, config)[0](**arguments)[1]
    torch.testing.assert_close(actual, loss_function(family)(**widened)[1], **TOLERANCE)


def _on_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    torch.argsort = StableSort(torch.argsort)
    for family in ("LwDetr", "Deimv2"):
        assert_same_result(family, [(5, 2), (0, 0)][rank])
    dist.destroy_process_group()


def test_two_ranks_of_which_one_has_no_targets(tmp_path):
    torch.multiprocessing.spawn(_on_rank, (tmp_path / "store",), nprocs=2)


def doubled_box_loss(original):
    def loss_boxes(self, *arguments):
        return {name: 2 * value for name, value in original(self, *arguments).items()}

    return loss_boxes


def rebind_method(monkeypatch):
    monkeypatch.setattr(loss_rt_detr.RTDetrLoss, "loss_boxes", doubled_box_loss(loss_rt_detr.RTDetrLoss.loss_boxes))


def rebind_class(monkeypatch):
    members = {"loss_boxes": doubled_box_loss(loss_rt_detr.RTDetrLoss.loss_boxes)}
    monkeypatch.setattr(loss_d_fine, "DFineLoss", type("DFineLoss", (loss_d_fine.DFineLoss,), members))


def rebind_function(monkeypatch):
    original = loss_function("DFine")

    @functools.wraps(original)
    def doubled(**arguments):
        total, losses, earlier = original(**arguments)
        return 2 * total, losses, earlier

    monkeypatch.setitem(loss_utils.LOSS_MAPPING, "DFineForObjectDetection", doubled)


@pytest.mark.parametrize("before_patching", [True, False])
@pytest.mark.parametrize("edit", [rebind_method, rebind_class, rebind_function])
def test_an_edit_gives_the_users_result(edit, before_patching, monkeypatch):
    config = config_of("DFine")
    case = loss_arguments("DFine", config, (3, 2))
    _, unedited = losses_and_gradients(loss_function("DFine"), *case)
    if before_patching:
        edit(monkeypatch)
    ours, report = patched_loss("DFine", config)
    assert ("edited" in report) == before_patching
    if not before_patching:
        edit(monkeypatch)
    expected = losses_and_gradients(loss_function("DFine"), *case)
    torch.testing.assert_close(losses_and_gradients(ours, *case), expected)
    assert not torch.allclose(expected[1][1], unedited[1])


@pytest.fixture
def unrecorded_release(monkeypatch):
    for name, known in known_code.KNOWN.items():
        if name.startswith("transformers_losses/"):
            older = [{**version, "releases": ["transformers 1"], "digests": ["a:0"]} for version in known.versions]
            monkeypatch.setitem(vars(known), "versions", older)
            monkeypatch.setattr(known, "_verdicts", {})


@pytest.mark.parametrize("family", FAMILIES)
def test_an_unmodified_newer_release_is_replaced_after_a_trial(family, unrecorded_release):
    assert_same_result(family, (3, 2))


def test_a_newer_release_that_fails_the_trial_keeps_its_code(unrecorded_release, monkeypatch):
    monkeypatch.setattr(transformers_criteria.RtDetrLoss, "num_boxes", lambda self, counts: 1.0)
    assert_same_result("RTDetrV2", (3, 2), expected_report="computes something else")


@pytest.mark.parametrize("before_patching", [True, False])
def test_a_changed_default_argument_is_an_edit(before_patching, monkeypatch):
    def change_the_temperature():
        monkeypatch.setattr(loss_d_fine.DFineLoss.loss_local, "__defaults__", (1,))

    config = config_of("DFine")
    case = loss_arguments("DFine", config, (3, 2))
    if before_patching:
        change_the_temperature()
    ours, _ = patched_loss("DFine", config)
    change_the_temperature()
    torch.testing.assert_close(losses_and_gradients(ours, *case), losses_and_gradients(loss_function("DFine"), *case))


@pytest.mark.parametrize(
    "duplicate", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_later_loss_type_is_followed(duplicate):
    config = config_of("DFine")
    model = duplicate(fastdetr.patch(HeadlessForObjectDetection("DFine", config)))
    model.loss_type = "RTDetrV2ForObjectDetection"
    case = loss_arguments("DFine", config, (3, 2))
    expected = losses_and_gradients(loss_function("RTDetrV2"), *case)
    torch.testing.assert_close(losses_and_gradients(model.loss_function, *case), expected)


def test_deleting_a_patched_model_frees_it_at_once():
    model = fastdetr.patch(HeadlessForObjectDetection("Detr", config_of("Detr")))
    model = copy.deepcopy(model)
    reference = weakref.ref(model)
    del model
    assert reference() is None


def test_a_subclass_keeps_its_own_loss_function():
    class Edited(HeadlessForObjectDetection):
        loss_function = staticmethod(loss_function("RTDetrV2"))

    model = fastdetr.patch(Edited("DFine", config_of("DFine")))
    assert model.loss_function is loss_function("RTDetrV2")


def test_a_learned_weight_gets_its_gradient():
    config = config_of("RTDetrV2")
    ours, _ = patched_loss("RTDetrV2", config)
    arguments, _ = loss_arguments("RTDetrV2", config, (3, 2))
    weight = torch.tensor(5.0, device=DEVICE, requires_grad=True)
    vars(config)["weight_loss_bbox"] = weight
    expected = losses_and_gradients(loss_function("RTDetrV2"), arguments, [weight])
    torch.testing.assert_close(losses_and_gradients(ours, arguments, [weight]), expected, **TOLERANCE)


def test_one_known_helper_in_the_place_of_another_is_an_edit(monkeypatch):
    monkeypatch.setattr(loss_rt_detr, "box_iou", loss_rt_detr.generalized_box_iou)
    _, report = patched_loss("RTDetrV2", config_of("RTDetrV2"))
    assert "its box_iou is edited" in report
