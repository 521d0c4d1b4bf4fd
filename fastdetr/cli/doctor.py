"""`fastdetr doctor`: what each op runs on each device, and whether that gives the reference's numbers."""

import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

import fastdetr.ops  # noqa: F401  (importing the ops registers them)
from fastdetr.bench.results import device_name, versions
from fastdetr.cli.options import Doctor
from fastdetr.ops.machinery import first_use
from fastdetr.ops.machinery.checks import compare_with_reference
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.registry import OPS, Op
from fastdetr.runtime.backends import current_backend
from fastdetr.runtime.installation import NOT_NVIDIA, OLD_CARD, cpu_instruction_set, why_no_extension


@dataclass
class Finding:
    """What `doctor` found for one form of one op's kernel on one device."""

    device: str
    op: str
    variant: str
    runs: str = ""  # what a call runs there, under the current backend
    reason: str = ""  # why that is not the kernel
    checked: list[str] = field(default_factory=list)  # the versions that were compared with the reference
    failure: str | None = None


def run(options: Doctor) -> int:
    """Prints the findings as they come, or as JSON at the end. Returns 1 if anything failed."""
    devices = [torch.device("cpu"), *[torch.device("cuda", index) for index in range(torch.cuda.device_count())]]
    report = {
        "versions": versions("torchvision", "fastdetr"),
        "cuda": torch.version.cuda,
        "backend": current_backend(),
        "extension": why_no_extension() or f"built; {cpu_instruction_set()} on this CPU",
        "devices": {str(device): device_name(device) for device in devices},
    }
    if not options.json:
        print(f"{report['versions']}\nbackend {report['backend']}; torch built for CUDA {report['cuda']}")
        print(f"C++ extension: {report['extension']}")
    findings = []
    for device in devices:
        if not options.json:
            print(f"\n{device}: {device_name(device)}")
        for finding in _examine(device, options.all):
            findings.append(finding)
            if not options.json:
                print(_line(finding), flush=True)
    failures = sum(finding.failure is not None for finding in findings)
    if options.json:
        print(
            json.dumps({"ok": not failures, **report, "findings": [dataclasses.asdict(f) for f in findings]}, indent=1)
        )
    else:
        print(f"\n{failures} of {len(findings)} checks FAILED" if failures else f"\nall {len(findings)} checks passed")
    return int(failures > 0)


def _line(finding: Finding) -> str:
    if finding.failure:
        verdict = f"FAILED: {finding.failure}"
    elif finding.checked:
        verdict = f"ok: {' and '.join(finding.checked)} checked against the reference"
    else:
        verdict = "ok"
    reason = f" ({finding.reason})" if finding.reason and not finding.failure else ""
    return f"  {finding.op:<22}{finding.variant:<35} {finding.runs:<20}{verdict}{reason}"


def _examine(device: torch.device, with_rare: bool) -> Iterator[Finding]:
    if device.type == "cuda":
        first_use.forget(device)
    for op in OPS.values():
        wanted = [sample for sample in op.small_samples() if with_rare or not sample.rare]
        for variant in dict.fromkeys(op.variant_of(sample) for sample in wanted):
            finding = Finding(str(device), op.name, variant)
            samples = op.small_samples(variant)
            try:
                if device.type == "cuda":
                    _check_on_gpu(op, samples, device, finding)
                else:
                    _check_on_cpu(op, samples, device, finding)
            except Exception as error:  # finding out is this command's purpose
                finding.failure = first_use.describe_failure(error)
            if device.type == "cuda" and not op.why_no_kernel(device):
                first_use.remember(op.name, variant, device, finding.failure)
            _note_choice(op, samples[0], device, finding)
            yield finding


def _check_on_gpu(op: Op, samples: list[Sample], device: torch.device, finding: Finding) -> None:
    obstacle = op.why_no_kernel(device)
    if obstacle in (NOT_NVIDIA, OLD_CARD):  # a stated limit, and no fault of the installation
        return
    if obstacle:
        finding.failure = obstacle
        return
    for sample in samples:
        compare_with_reference(op.kernel, op.reference, sample, op.gradients, device, captured=True)
    finding.checked += ["the kernel", "its graph"]


def _check_on_cpu(op: Op, samples: list[Sample], device: torch.device, finding: Finding) -> None:
    if op.cpu_is_native and why_no_extension():
        finding.failure = why_no_extension()
        return
    if op.cpu is not None:
        for sample in samples:
            compare_with_reference(op.cpu, op.reference, sample, op.gradients, device)
        finding.checked.append("the CPU version")
    interprets = op.kernel is not op.cpu and not op.why_no_kernel(device)
    if interprets and not op.declines(samples[0].make(Draw(device))):
        for sample in samples:
            compare_with_reference(op.kernel, op.reference, sample, op.gradients, device)
        finding.checked.append("the interpreted kernel")


def _note_choice(op: Op, sample: Sample, device: torch.device, finding: Finding) -> None:
    try:
        choice = op.choose(sample.make(Draw(device)))
    except RuntimeError as error:  # the fused backend refuses, or a failed kernel has left the device unusable
        finding.runs = "nothing"
        finding.reason = str(error)
        return
    finding.runs = op.describe(choice, device)
    finding.reason = choice.reason
