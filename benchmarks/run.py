"""Times every workload beside its baseline and every installed peer, into results/<device>.csv."""

import logging
import re
from pathlib import Path

import interfaces
import mask_losses
import patched_losses
import patched_models
import peers
import torch
import tyro
from real_inputs import available_inputs

from fastdetr.bench import suite
from fastdetr.bench.measure import OURS, device_name, measure, record
from fastdetr.runtime.devices import pick_device

RESULTS = Path(__file__).with_name("results")


def all_workloads(device, quick=False, only=None):
    inputs = available_inputs()
    extra = [*patched_losses.workloads(inputs), *suite.detector_workloads(), *interfaces.workloads(inputs)]
    extra += mask_losses.workloads()
    extra += patched_models.workloads(inputs)
    return suite.select([*suite.workloads(inputs), *extra], device, quick, only)


def main(
    only: str | None = None, providers: str = "", quick: bool = False, seconds: float = 1, results: Path = RESULTS
) -> None:
    """`only` and `providers` are regular expressions. Ours always runs, so each ratio is from one run."""
    logging.getLogger("fastdetr").setLevel(logging.WARNING)
    device, failed = pick_device(), False
    path = results / f"{re.sub(r'[^a-z0-9]+', '-', device_name(device).lower())}.csv"
    for workload in all_workloads(device, quick, only):
        case = workload.case(device)
        case.providers |= peers.providers_for(workload, case, device)
        print(workload.op, workload.name, flush=True)
        for name in [name for name in case.providers if name == OURS or re.search(providers, name)]:
            try:
                if name == OURS:
                    case.check()
                timing = measure(workload, case, name, device, seconds)
            except Exception as error:
                failed |= name == OURS
                print(
                    f"  {name:<36}did not run: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True
                )
                continue
            finally:
                torch.compiler.reset()
            record(timing, path)
            print(f"  {name:<36}{timing.median_ms:>11.3f} ms{timing.peak_mb:>9.0f} MB", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
