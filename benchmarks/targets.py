"""The project's speed and memory targets, and whether a results file meets them."""

import re
from typing import NamedTuple


class Target(NamedTuple):
    title: str
    workloads: str  # a regular expression for "op workload"
    against: str  # one for providers; the fastest that ran counts
    cpu: float | None
    gpu: float | None
    ours: str = "fastdetr"
    column: str = "median_ms"


LARGE = r"linear_assignment ((detr|deformable|dino) batch 32|rfdetr|dense|letr|uniform 208)"
SMALL = r"linear_assignment (detr|deformable|dino) batch [28] "
EAGER, COMPILED, PATCH = r"transformers( channels-last)?$", "transformers compiled", "fastdetr patch"
ENCODER = "deformable_attention encoder"
DECODER = "deformable_attention decoder"
OTHER_KERNELS = "deformops|birder|MultiScaleDeformableAttention"
DEFORMABLE_DETR = "patched_model Deformable DETR"
TARGETS = [
    Target("Solver, from 96 problems or 50 targets up, against a SciPy loop", LARGE, "scipy", 5, 20),
    Target("Solver, below that, against a SciPy loop", SMALL, "scipy", 1, 1),
    Target(
        "Solver, from 96 problems or 50 targets up, against the fastest other solver",
        LARGE,
        "lapx|birder|torch-linear",
        2,
        2,
    ),
    Target("Matching cost against `torch.compile`", "match_cost", "torch compiled", None, 2),
    Target("Criterion, batch 2 and 8, against transformers", "criterion detr batch [28] ", "transformers", None, 20),
    Target("Criterion, batch 32, against transformers", "criterion detr batch 32 ", "transformers", 10, 20),
    Target("A loss of your own against the per-layer version", "own_loss", "torch", 3, None),
    Target("Criterion with focal cost and groups against rfdetr", "criterion rfdetr", "rfdetr", None, 2),
    Target("Attention against the best SDPA backend", "attention", "torch( sdpa.*)?$", None, 2),
    Target("Attention against FlashAttention-2 on packed tokens", "attention", "torch flash", None, 1.2),
    Target("Deformable attention, encoders, against `grid_sample`", ENCODER, "torch grid_sample", 20, 10),
    Target("Deformable attention, decoders, against `grid_sample`", DECODER, "torch grid_sample", 6, 5),
    Target("Deformable attention, encoders, against the fastest other kernel", ENCODER, OTHER_KERNELS, None, 1.5),
    Target("Deformable attention, decoders, against the fastest other kernel", DECODER, OTHER_KERNELS, None, 1),
    Target("Patched Deformable DETR training step", f"{DEFORMABLE_DETR} training", "transformers", 3, 2.5),
    Target(
        "Patched Deformable DETR training memory",
        f"{DEFORMABLE_DETR} training",
        "transformers",
        2,
        None,
        column="peak_mb",
    ),
    Target("Patched Deformable DETR inference", f"{DEFORMABLE_DETR} inference", "transformers", 2, 2),
    Target("Patched RT-DETRv2 and D-FINE training", "patched_model (RT-DETRv2|D-FINE) train", "transformers", 1.25, 2),
    Target("The same, inference", "patched_model (RT-DETRv2|D-FINE) inference", "transformers", 1.4, 1.5),
    Target("Patched Mask2Former training", "patched_model Mask2Former training", "transformers", 1.4, 1.7),
    Target("Patched Mask2Former pixel decoder", "patched_model Mask2Former pixel decoder", "transformers", 2, 2),
    Target("Inference, batch 1, against transformers", "inference 800x1066 batch 1$", EAGER, 1.3, 4),
    Target("Inference, batch 16, against transformers", "inference 800x1066 batch 16", EAGER, None, 2),
    Target(
        "Inference against ONNX Runtime (CPU) or compiled transformers (GPU)",
        "inference 800",
        f"onnxruntime|{COMPILED}",
        1.05,
        1.5,
    ),
    Target("Training step, batch 2, against transformers", "training_step batch 2$", EAGER, 1.3, 5),
    Target("Training step, batch 16, against transformers", "training_step batch 16$", EAGER, None, 2.5),
    Target("Training step against compiled transformers", "training_step batch (2|16)$", COMPILED, None, 2),
    Target(
        "Training memory, batch 16, against transformers",
        "training_step batch 16$",
        EAGER,
        None,
        1 / 0.6,
        column="peak_mb",
    ),
    *(
        Target(
            f"Patched DETR and Deformable loss, batch {n}",
            f"patched_loss (detr|deformable) batch {n}$",
            "transformers",
            4,
            None,
        )
        for n in (2, 8, 32)
    ),
    Target("Patched Mask2Former loss", "patched_loss mask2former", "transformers", 2, 5),
    Target("Patched RT-DETRv2 loss", "patched_loss rt_detr", "transformers", 4, 10),
    Target("Patched D-FINE loss", "patched_loss d_fine", "transformers", 3, 10),
    Target("Patched DETR inference", "inference 800x1066 batch 1$", "transformers$", 1.2, None, PATCH),
    Target("Patched DETR training step, batch 2", "training_step batch 2$", "transformers$", None, 2, PATCH),
    Target("Mask training step against transformers", "training_step masks", EAGER, 3, None),
    Target("Mask training memory against transformers", "training_step masks", EAGER, 2, None, column="peak_mb"),
    Target("LETR fine training step against stock modules and SciPy", "training_step letr", "torch", None, 3),
    Target("RetinaNet assignment and loss against torchvision", "retinanet_loss 200000", "torchvision", 1, 3),
    Target(
        "RetinaNet loss memory against torchvision", "retinanet_loss 200000", "torchvision", None, 4, column="peak_mb"
    ),
    Target("Table Transformer against transformers", "table_transformer", "transformers", 1.5, None),
    Target("RT-DETRv2 and D-FINE training, batch 4", "fine_tuning .* batch 4$", "transformers.Trainer", None, 3),
    Target("RT-DETRv2 and D-FINE training, batch 16", "fine_tuning .* batch 16$", "transformers.Trainer", None, 2),
    Target("One loader worker against `DetrImageProcessor`", "loader", "transformers", 2, None),
]


def ratios(target, workloads):
    """`workloads` maps "op workload" to its rows by provider."""
    for name, rows in workloads.items():
        theirs = [float(row[target.column]) for provider, row in rows.items() if re.match(target.against, provider)]
        if re.match(target.workloads, name) and theirs and target.ours in rows:
            yield min(theirs) / max(float(rows[target.ours][target.column]), 1e-9)


def rows_for(workloads, gpu):
    for target in TARGETS:
        if (goal := target.gpu if gpu else target.cpu) is None:
            continue
        measured = sorted(ratios(target, workloads))
        shown = " to ".join(
            dict.fromkeys(f"{value:.2f}x" if value < 2 else f"{value:.1f}x" for value in measured[:1] + measured[-1:])
        )
        misses = sum(value < goal for value in measured)
        verdict = (
            "not measured"
            if not measured
            else "met"
            if not misses
            else "**missed**"
            if misses == len(measured)
            else f"**missed** in {misses} of {len(measured)}"
        )
        yield target.title, f"{goal:.3g}x", shown, verdict
