"""Times candidate tilings on this GPU, and writes the winners into kernels/tilings.json under its architecture.

Without a GPU, `--rehearse` runs two candidates of each kernel in Triton's interpreter and writes nothing.
"""

import functools
import itertools
import json
import re
import time
from pathlib import Path

import torch
import triton
import tyro

import fastdetr
from fastdetr import ops
from fastdetr.bench.inputs import FAMILIES, Inputs
from fastdetr.kernels import tiling
from fastdetr.runtime.devices import pick_device
from fastdetr.runtime.files import replacing

DEVICE = pick_device()


def attention_calls(name, small):
    """The shapes of an encoder and a decoder, since one tiling serves both."""
    kernel, numbers, size = name.split()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if numbers == "tf32" else "ieee"
    dtype = torch.float32 if numbers != "half" else torch.float16 if small else torch.bfloat16
    for batch, queries, keys in (
        [(1, 9, 20)] if small else [(2, 850, 850), (16, 850, 850), (2, 3400, 3400), (16, 100, 850)]
    ):
        q, k, v = (
            torch.randn(batch, 8, n, int(size), device=DEVICE, dtype=dtype, requires_grad=True)
            for n in (queries, keys, keys)
        )
        padding = torch.arange(keys, device=DEVICE).expand(batch, -1) >= 0.9 * keys
        forward = functools.partial(ops.attention, q, k, v, key_padding_mask=padding, dropout_p=0.1)
        yield (
            forward
            if kernel == "attention_forward"
            else lambda f=forward, leaves=(q, k, v): torch.autograd.grad(f().sum(), leaves)
        )


def loss_calls(name, small):
    for family, batch in [("detr", 1)] if small else [("detr", 2), ("detr", 32), ("dino", 8)]:
        logits, boxes, dicts = Inputs().problem(FAMILIES[family], batch, "trained")
        logits, boxes, targets = (
            logits.to(DEVICE).requires_grad_(),
            boxes.to(DEVICE),
            fastdetr.Targets.from_list(dicts).to(DEVICE),
        )
        cost = functools.partial(ops.match_cost, logits, boxes, targets)
        chosen = ops.linear_assignment(cost(), targets.counts).query_of_target
        loss = functools.partial(ops.set_loss, logits, boxes, targets, chosen)
        yield cost if name == "match_cost" else lambda f=loss, leaf=logits: torch.autograd.grad(f().terms.sum(), leaf)


def candidates(name, default):
    grid = {"BLOCK_Q": (16, 32, 64), "BLOCK_C": (32, 128), "num_warps": (2, 4, 8)}
    if name.startswith("attention"):
        own, inner = ("BLOCK_K", "BLOCK_Q") if "grad_keys" in name else ("BLOCK_Q", "BLOCK_K")
        grid = {own: (64, 128), inner: (32, 64, 128), "num_warps": (4, 8), "num_stages": (2, 3)}
    return [default, *(default | dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))]


def milliseconds(call):
    if DEVICE.type == "cuda":
        call()
        return triton.testing.do_bench_cudagraph(call, rep=5)
    started = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - started)


def write(path):
    def table(entries):
        return (
            "{\n" + ",\n".join(f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()) + "\n}"
        )

    with replacing(path) as temporary:
        temporary.write_text(
            "{" + ",\n".join(f'"{name}": {table(entries)}' for name, entries in tiling.tables().items()) + "}\n"
        )


def main(only: str = "half 32|match_cost|set_loss", rehearse: bool = False) -> None:
    """`only` is a regular expression for the tilings' names; the default is DETR's."""
    if DEVICE.type != "cuda" and not rehearse:
        raise SystemExit("tuning needs a GPU")
    table = tiling.tables().setdefault(tiling.architecture(DEVICE), {})
    for name, default in [entry for entry in tiling.tables()["default"].items() if re.search(only, entry[0])]:
        with fastdetr.backend("fused"):
            calls, results = list((attention_calls if name.startswith("attention") else loss_calls)(name, rehearse)), []
            for candidate in candidates(name, default)[: 2 if rehearse else None]:
                table[name] = candidate
                try:
                    # A product, so that every shape counts alike.
                    results.append(
                        (torch.tensor([milliseconds(call) for call in calls]).log().mean().exp().item(), table[name])
                    )
                except triton.OutOfResources:
                    continue
        best, table[name] = min(results, key=lambda result: result[0])
        print(f"{name}: {results[0][0]:.4f} ms to {best:.4f} ms with {table[name]}", flush=True)
        if not rehearse:
            write(Path(tiling.__file__).with_name("tilings.json").resolve())


if __name__ == "__main__":
    tyro.cli(main)
