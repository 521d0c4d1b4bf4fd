"""transformers' loss functions, patched, on `cuda`."""

import pytest
import simulated_gpu
import torch
from loss_cases import FAMILIES, config_of, loss_arguments, loss_function, losses_and_gradients, patched_loss

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("reference_values")]


@pytest.mark.parametrize("family", FAMILIES)
def test_it_gives_the_hosts_result_without_a_wait(family, waits_raise):
    config = config_of(family)
    ours, _ = patched_loss(family, config)
    case = loss_arguments(family, config, (1, 0, 1))  # with one target an image, no votes for the union tie
    losses_and_gradients(ours, *case)
    with waits_raise():
        actual = losses_and_gradients(ours, *case)
    torch.testing.assert_close(actual, losses_and_gradients(loss_function(family), *case), atol=1e-5, rtol=1e-4)


@pytest.mark.simulated
@pytest.mark.parametrize(("family", "most"), [("RTDetrV2", 100), ("DFine", 450)])
def test_launches_are_few_and_do_not_grow_with_the_batch(family, most):
    config = config_of(family)
    ours, _ = patched_loss(family, config)
    launches = []
    for counts in [(2, 1), (2, 1), (9, 0, 4, 7, 1)]:
        case = loss_arguments(family, config, counts)
        with simulated_gpu.count() as counted:
            losses_and_gradients(ours, *case)
        launches.append(counted.launches)
    assert launches[1] == launches[2] < most
