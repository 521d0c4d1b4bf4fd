"""Times candidate tilings on this GPU, and writes the winners into kernels/tilings.json under its architecture.

Each tiling is timed on the large samples that use it, and a winner is kept only if it then passes its op's check.
Without a GPU, `--rehearse` runs two candidates of each on small samples in Triton's interpreter, and writes nothing.
"""

import itertools
import json
import re
import statistics
import time
from pathlib import Path

import torch
import triton
import tyro
from hardware import has_real_gpu

import fastdetr.ops  # noqa: F401
from fastdetr.kernels import tiling
from fastdetr.ops.machinery.checks import compare_with_reference, step_of
from fastdetr.ops.machinery.samples import Draw
from fastdetr.ops.registry import OPS
from fastdetr.runtime.devices import pick_device
from fastdetr.runtime.files import replacing

DEVICE = pick_device()
USUAL = "half 32|^match_cost|^set_loss|^deformable_attention|^mask_|^uncertain_points"


class WatchedTable(dict):
    """An architecture's tilings, which notes the names that the launchers ask for."""

    def __init__(self, entries):
        super().__init__(entries)
        self.asked = set()

    def get(self, name):
        self.asked.add(name)
        return super().get(name)


def step(op, sample):
    return step_of(op.kernel, sample.make(Draw(DEVICE)), op.gradients if sample.trains else ())


def users_of(name, table, large):
    """The op that has this tiling, and those of its samples that use it."""
    op = max((op for op in OPS.values() if name.startswith(op.name)), key=lambda op: len(op.name))
    samples = []
    for sample in op.samples():
        if sample.large == large and name in tilings_of(op, sample, table):
            samples.append(sample)
    return op, samples


def tilings_of(op, sample, table):
    """Runs the launchers on empty tensors, with the kernels themselves switched off."""
    table.asked.clear()
    kernel_type = triton.runtime.KernelInterface
    launch, architecture = kernel_type.__getitem__, tiling.architecture
    kernel_type.__getitem__ = lambda kernel, grid: lambda *arguments, **options: None
    tiling.architecture = lambda device: architecture(DEVICE)
    try:
        step_of(op.kernel, sample.make(Draw(torch.device("meta"))), op.gradients if sample.trains else ())()
    finally:
        kernel_type.__getitem__, tiling.architecture = launch, architecture
    return set(table.asked)


def candidates(name, default):
    """The default, then every combination of the settings worth trying."""
    if name.startswith("attention"):
        own, inner = ("BLOCK_K", "BLOCK_Q") if "grad_keys" in name else ("BLOCK_Q", "BLOCK_K")
        grid = {own: (64, 128), inner: (32, 64, 128), "num_warps": (4, 8), "num_stages": (2, 3)}
    else:
        first_block = next(setting for setting in default if setting.startswith(("BLOCK", "UNROLL")))
        size = default[first_block]
        grid = {first_block: (max(size // 2, 1), size, 2 * size), "num_warps": (2, 4, 8)}
    others = [default | dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [default, *(other for other in others if other != default)]


def milliseconds(call):
    call()
    if DEVICE.type == "cuda":
        return triton.testing.do_bench_cudagraph(call, rep=5)
    started = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - started)


def ranked(name, table, tilings, steps):
    """(time, tiling) for each that compiles, fastest first. In a geometric mean every shape counts alike."""
    results = []
    for candidate in tilings:
        table[name] = candidate
        try:
            results.append((statistics.geometric_mean(milliseconds(call) for call in steps), table[name]))
        except Exception as error:  # too large for the card, or refused by the compiler
            print(f"{name}: {table[name]} does not run: {str(error)[-100:]}")
    return sorted(results, key=lambda result: result[0])


def is_right(name, op, samples):
    try:
        for sample in samples:
            compare_with_reference(op.kernel, op.reference, sample, op.gradients, DEVICE)
    except Exception as error:
        print(f"{name}: REJECTED, {error}")
        return False
    return bool(samples)


def write(path):
    def table(entries):
        lines = [f"  {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        return "{\n" + ",\n".join(lines) + "\n}"

    tables = [f'"{name}": {table(entries)}' for name, entries in tiling.tables().items()]
    with replacing(path) as temporary:
        temporary.write_text("{" + ",\n".join(tables) + "}\n")


def main(only: str = USUAL, rehearse: bool = False) -> None:
    """`only` is a regular expression for the tilings' names; the default is what today's DETRs use."""
    if not has_real_gpu() and not rehearse:
        raise SystemExit("tuning needs a real GPU")
    defaults = dict(tiling.tables()["default"])
    architecture = tiling.architecture(DEVICE)
    table = tiling.tables()[architecture] = WatchedTable(tiling.tables().get(architecture, {}))
    for name in [name for name in defaults if re.search(only, name)]:
        op, small = users_of(name, table, large=False)
        small = [sample for sample in small if not op.declines(sample.make(Draw(DEVICE)))]
        timed = small[:1] if rehearse else users_of(name, table, large=True)[1]
        tilings = candidates(name, defaults[name])[: 2 if rehearse else None]
        for fastest, candidate in ranked(name, table, tilings, [step(op, sample) for sample in timed]):
            table[name] = candidate
            if is_right(name, op, small):
                print(f"{name}: {fastest:.4f} ms with {table[name]}", flush=True)
                break
        else:
            raise SystemExit(f"no tiling of {name} passed its check")
        if not rehearse:
            write(Path(tiling.__file__).with_name("tilings.json").resolve())


if __name__ == "__main__":
    tyro.cli(main)
