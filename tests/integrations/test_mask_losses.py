"""`patch` on transformers' Mask2Former and EoMT criteria. From one seed, both draw the same points."""

import copy
import os
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from helpers import DEVICE
from mask_cases import call_transformers, mask_targets, predictions, seeded_results, transformers_criterion

import fastdetr
from fastdetr.integrations.criteria import mask2former
from fastdetr.integrations.machinery.fingerprint import Fingerprint
from fastdetr.integrations.machinery.swapping import CannotPatch

modeling = pytest.importorskip("transformers.models.mask2former.modeling_mask2former")
TOLERANCE = {"atol": 1e-5, "rtol": 1e-4}


def results(criterion, leaves, targets):
    return seeded_results(lambda: call_transformers(criterion, *leaves, targets), leaves)


def patched_copy(criterion):
    return fastdetr.patch(copy.deepcopy(criterion))


@pytest.mark.parametrize(
    ("model", "name"), [("mask2former", "Mask2Former"), ("eomt", "Eomt"), ("eomt_dinov3", "EomtDinov3")]
)
@pytest.mark.parametrize("counts", [(2, 0, 7), (0, 0, 0)])
def test_losses_gradients_and_random_state_are_the_hosts(model, name, counts):
    theirs = transformers_criterion(model, name)
    ours = pickle.loads(pickle.dumps(patched_copy(theirs)))
    assert any("fused class and mask losses" in line for line in ours.patch_report)
    for criterion in (ours, theirs):  # settings are read live
        criterion.num_points, criterion.importance_sample_ratio, criterion.matcher.cost_dice = 50, 0.5, 20
    leaves, targets = predictions(3, 3, 5), mask_targets(counts)
    with torch.profiler.profile() as profile:
        actual = results(ours, leaves, targets)
    assert "aten::topk" not in {event.name for event in profile.events()}
    torch.testing.assert_close(actual, results(theirs, leaves, targets), **TOLERANCE)


def test_soft_targets_keep_their_values():
    theirs, leaves, targets = transformers_criterion(), predictions(1, 2, 5), mask_targets([2, 3])
    for target in targets:
        target["masks"] = target["masks"] * 0.7 + 0.1
    expected = results(theirs, leaves, targets)
    torch.testing.assert_close(results(patched_copy(theirs), leaves, targets), expected, **TOLERANCE)


def check_bf16():
    theirs, leaves, targets = (
        transformers_criterion(),
        predictions(2, 3, 5, dtype=torch.bfloat16),
        mask_targets([2, 0, 7]),
    )
    losses, gradients, _ = results(theirs, [leaf.detach().float().requires_grad_() for leaf in leaves], targets)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        our_losses, our_gradients, _ = results(patched_copy(theirs), leaves, targets)
    torch.testing.assert_close(our_losses, losses, **TOLERANCE)
    torch.testing.assert_close(our_gradients, [gradient.bfloat16() for gradient in gradients])


def test_bf16_predictions_give_the_hosts_fp32_result():
    check_bf16()


@pytest.mark.gpu
def test_bf16_predictions_give_the_hosts_fp32_result_on_a_gpu():
    check_bf16()


def test_a_nan_mask_is_left_unmatched_as_the_host_leaves_it():
    theirs, leaves, targets = transformers_criterion(), predictions(2, 2, 5), mask_targets([2, 4])
    leaves[1].detach()[:, :, 1] = torch.nan
    actual = results(patched_copy(theirs), leaves, targets)
    torch.testing.assert_close(actual, results(theirs, leaves, targets), **TOLERANCE)


def certain_first(criterion, monkeypatch):
    criterion.calculate_uncertainty = torch.abs


def doubled_dice(criterion, monkeypatch):
    monkeypatch.setattr(modeling, "dice_loss", lambda inputs, labels, count: 2 * inputs.mean())


def other_cost(criterion, monkeypatch):
    monkeypatch.setattr(modeling, "pair_wise_dice_loss", lambda inputs, labels: inputs @ labels.T)


def hooked_matcher(criterion, monkeypatch):
    criterion.matcher.register_forward_hook(lambda _, __, pairs: [(a.flip(0), b) for a, b in pairs])


def scaled_forward(criterion, monkeypatch):
    forward = criterion.forward
    criterion.forward = lambda *arguments: {name: 2 * loss for name, loss in forward(*arguments).items()}


@pytest.mark.parametrize("edit", [certain_first, doubled_dice, other_cost, hooked_matcher, scaled_forward])
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_edit_gives_the_users_own_result(edit, when, monkeypatch):
    theirs, ours = transformers_criterion(), transformers_criterion()
    if when == "after":
        fastdetr.patch(ours)
    for criterion in (theirs, ours):
        edit(criterion, monkeypatch)
    if when == "before":
        fastdetr.patch(ours)
    leaves, targets = predictions(2, 2, 5), mask_targets([2, 4])
    torch.testing.assert_close(results(ours, leaves, targets), results(theirs, leaves, targets), **TOLERANCE)


def test_targets_of_different_sizes_run_the_hosts_code():
    theirs, leaves = transformers_criterion(), predictions(2, 2, 5)
    targets = mask_targets([2]) + mask_targets([3], size=(30, 11))
    torch.testing.assert_close(results(patched_copy(theirs), leaves, targets), results(theirs, leaves, targets))


def test_the_trial_of_an_unrecorded_release_tells_right_from_wrong(monkeypatch):
    criterion = transformers_criterion()
    mask2former._try_on_small_inputs(criterion.matcher, mask2former.TransformersMatcher)
    fastdetr.patch(criterion.matcher)
    mask2former._try_on_small_inputs(criterion, mask2former.TransformersCriterion)
    doubled_dice(criterion, monkeypatch)
    with pytest.raises(CannotPatch, match="computes something else"):
        mask2former._try_on_small_inputs(criterion, mask2former.TransformersCriterion)


def halved(values: torch.Tensor):
    return values / 2


def calls_a_script(values):
    return halved_script(values)  # noqa: F821


def test_a_fingerprint_covers_a_scripted_helper(monkeypatch):
    """The original Mask2Former scripts its loss functions."""
    monkeypatch.setitem(globals(), "halved_script", torch.jit.script(halved))
    assert {digest.partition(":")[0] for digest in Fingerprint.of(calls_a_script).digests} == {
        "calls_a_script",
        "halved",
    }


def one_rank(rank, store):
    import accelerate

    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"
    )
    dist.init_process_group(
        "gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timedelta(minutes=5)
    )
    assert accelerate.PartialState(cpu=True).num_processes == 2
    theirs = transformers_criterion(device="cpu")
    leaves, targets = predictions(2, 2, 5, device="cpu"), mask_targets([7 * rank, 3 * rank], device="cpu")
    ours = patched_copy(theirs)
    # In the second batch, only one rank has to run the host's code.
    uneven = mask_targets([4], device="cpu") + mask_targets([5], size=(21, 26 + rank), device="cpu")
    batches = [targets, uneven, targets]
    actual = [results(ours, leaves, batch) for batch in batches]
    torch.testing.assert_close(actual, [results(theirs, leaves, batch) for batch in batches], **TOLERANCE)
    dist.destroy_process_group()


def test_two_ranks_of_which_one_has_no_targets(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (tmp_path / "store",), nprocs=2)


@pytest.mark.gpu
@pytest.mark.simulated
def test_it_never_waits_and_takes_a_tenth_of_the_launches():
    import simulated_gpu

    theirs, targets = transformers_criterion(), mask_targets([2, 3], dtype=torch.float32)
    logits, masks = ([layer.detach().requires_grad_() for layer in leaf] for leaf in predictions(10, 2, 5))

    def counts_of(criterion):
        for _ in range(2):
            with simulated_gpu.interpreting(0), simulated_gpu.count() as counts:
                losses = call_transformers(criterion, logits, masks, targets)
                torch.autograd.grad(torch.stack(list(losses.values())).sum(), logits + masks)
        return counts

    ours = counts_of(patched_copy(theirs))
    assert ours.waits == 0
    assert 10 * ours.launches <= counts_of(theirs).launches
