"""Mask2Former's matcher and loss in transformers, forward and backward, with and without `fastdetr.patch`.

python benchmarks/mask_losses.py                                         # times, on this machine's device
SIMULATED_GPU_VALUES=0 tests/simulated_gpu/run benchmarks/mask_losses.py --count
"""

import argparse
import copy
import functools
import gc

import torch
import torch.nn.functional as F

import fastdetr
from fastdetr.bench.measure import measure, warm_up
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.runtime.devices import pick_device

LAYERS, QUERIES, CLASSES, MASK_SIZE, TARGET_SIZE = 10, 100, 80, 256, 1024
# Targets per image: COCO's instances average 7, and its panoptic segments 11.
COUNTS = {"instances": (5, 9), "crowded": (20, 30)}


def blobs(count, size, device):
    """Smooth random maps [count, size, size], whose signs make a few regions."""
    return F.interpolate(torch.randn(1, count, 8, 8, device=device), size, mode="bilinear")[0]


def case(counts, device):
    from transformers import Mask2FormerConfig
    from transformers.models.mask2former.modeling_mask2former import Mask2FormerLoss

    images = len(counts)
    shape = images, QUERIES, MASK_SIZE, MASK_SIZE
    masks = [(5 * blobs(images * QUERIES, MASK_SIZE, device)).view(shape).requires_grad_() for _ in range(LAYERS)]
    logits = [torch.randn(images, QUERIES, CLASSES + 1, device=device, requires_grad=True) for _ in range(LAYERS)]
    earlier = [{"masks_queries_logits": a, "class_queries_logits": b} for a, b in zip(masks, logits, strict=True)][1:]
    # transformers takes its targets as floats.
    mask_labels = [(blobs(count, TARGET_SIZE, device) > 0.5).float() for count in counts]
    class_labels = [torch.randint(CLASSES, (count,), device=device) for count in counts]
    theirs = Mask2FormerLoss(Mask2FormerConfig(num_labels=CLASSES), {}).to(device)
    ours = fastdetr.patch(copy.deepcopy(theirs))

    def forward(criterion):
        losses = criterion(masks[0], logits[0], mask_labels, class_labels, earlier)
        return torch.stack(list(losses.values())).sum()

    def step(criterion):
        return torch.autograd.grad(forward(criterion), masks + logits)

    def check():
        totals = []
        for criterion in (ours, theirs):
            torch.manual_seed(0)
            totals.append(forward(criterion).detach())
        torch.testing.assert_close(*totals, rtol=1e-4, atol=0)

    criteria = {OURS: ours, "transformers": theirs}
    providers = {name: lambda own=own: functools.partial(step, own) for name, own in criteria.items()}
    return Case(providers, check, {name: functools.partial(forward, own) for name, own in criteria.items()})


def workloads():
    kernels = "mask_cost", "linear_assignment", "uncertain_points", "mask_loss"
    for name, counts in COUNTS.items():
        yield Workload("patched_loss", f"mask2former {name} batch 2", functools.partial(case, counts), kernels)


def print_counts(name, case):
    """Memory is counted above the inputs. The forward passes go first, since autograd frees a step's results late."""
    import simulated_gpu

    torch.ones(2, 2, device="cuda").matmul(torch.ones(2, 2, device="cuda"))  # cuBLAS takes its workspace
    gc.collect()
    inputs = torch.cuda.memory_allocated()

    def peak_mib(call):
        torch.cuda.reset_peak_memory_stats()
        call()
        return round((torch.cuda.max_memory_allocated() - inputs) / 2**20)

    forward_peaks = {provider: peak_mib(forward) for provider, forward in case.inputs.items()}
    for provider, make_step in case.providers.items():
        step = make_step()
        peak = peak_mib(step)
        with simulated_gpu.count() as counts:
            step()
        work = f"{counts.launches} launches, {counts.waits} waits, {counts.bytes_moved / 1e9:.1f} GB moved"
        print(name, provider, f"{work}, peak {forward_peaks[provider]} MiB forward and {peak} MiB with the gradients")


def print_times(workload, case, device):
    case.check()
    contenders = [warm_up(case, provider, device) for provider in case.providers]
    for timing in measure(workload, case, contenders, device, seconds=3):
        print(workload.name, timing.provider, f"{timing.median_ms:.1f} ms, peak {timing.peak_mb:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", action="store_true", help="count launches, waits and memory on the simulated GPU")
    options, device = parser.parse_args(), pick_device()
    for workload in workloads():
        if options.count:
            print_counts(workload.name, workload.case(device))
        else:
            print_times(workload, workload.case(device), device)
