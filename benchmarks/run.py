"""Times every workload beside its baseline and every installed peer, into results/<device>.csv."""

import logging
import re
from pathlib import Path

import families
import interfaces
import mask_losses
import own_loss
import patched_losses
import patched_models
import peers
import torch
import tyro
from real_inputs import available_inputs

from fastdetr.bench import suite
from fastdetr.bench.measure import measure, warm_up
from fastdetr.bench.results import device_name, record
from fastdetr.bench.workload import OURS
from fastdetr.runtime.devices import pick_device

RESULTS = Path(__file__).with_name("results")


def all_workloads(device, quick=False, only=None):
    inputs = available_inputs()
    extra = [*patched_losses.workloads(inputs), *suite.detector_workloads(), *interfaces.workloads(inputs)]
    extra += own_loss.workloads(inputs)
    extra += mask_losses.workloads()
    extra += patched_models.workloads(inputs)
    extra += families.workloads(inputs)
    return suite.select([*suite.workloads(inputs), *extra], device, quick, only)


def contenders_for(case, providers, device):
    """Ours, which must first pass its check, and those of the others that run here."""
    case.check()
    contenders = [warm_up(case, OURS, device)]
    for name in case.providers:
        if name != OURS and re.search(providers, name):
            try:
                contenders.append(warm_up(case, name, device))
            except Exception as error:
                say_failure(name, error)
    return contenders


def say_failure(name, error):
    print(f"  {name:<36}did not run: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)


def main(
    only: str | None = None, providers: str = "", quick: bool = False, seconds: float = 1, results: Path = RESULTS
) -> None:
    """`only` and `providers` are regular expressions. Ours always runs, in turn with the others."""
    logging.getLogger("fastdetr").setLevel(logging.WARNING)
    device = pick_device()
    failed = False
    path = results / f"{re.sub(r'[^a-z0-9]+', '-', device_name(device).lower())}.csv"
    for workload in all_workloads(device, quick, only):
        print(workload.op, workload.name, flush=True)
        try:
            case = workload.case(device)
            case.providers |= peers.providers_for(workload, case, device)
            timings = measure(workload, case, contenders_for(case, providers, device), device, seconds)
        except Exception as error:
            failed = True
            say_failure(OURS, error)
            continue
        finally:
            torch.compiler.reset()
        for timing in timings:
            record(timing, path)
            replay = f"{timing.replay_ms:>11.3f} ms as a graph" if timing.replay_ms else ""
            print(f"  {timing.provider:<36}{timing.median_ms:>11.3f} ms{timing.peak_mb:>9.0f} MB{replay}", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
