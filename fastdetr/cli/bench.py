"""`fastdetr bench`: checks each workload's result, and times it beside its baseline."""

import dataclasses
import json
import math
from dataclasses import dataclass, field

import torch

from fastdetr.bench import suite
from fastdetr.bench.inputs import Inputs
from fastdetr.bench.measure import measure, warm_up
from fastdetr.bench.results import Timing, device_name, record, versions
from fastdetr.bench.workload import Workload
from fastdetr.cli.options import Bench
from fastdetr.ops.registry import OPS
from fastdetr.runtime.devices import pick_device

_NAMES = "{:<22}{:<40}"
_TIMES = "{:>10}{:>13}{:>8}  "
_CODE = "{:<19}{}"


@dataclass
class _Row:
    op: str
    workload: str
    ours_ran: str
    mismatch: str | None = None
    timings: list[Timing] = field(default_factory=list)  # ours, and then the baseline's


def run(options: Bench) -> int:
    """Returns 1 if any result differs from its baseline's."""
    device = pick_device(options.device)
    workloads = _chosen_workloads(options, device)
    if not options.json:
        _print_header(device)
    rows = []
    for workload in workloads:
        row = _check_and_time(workload, device, seconds=0.3 if options.quick else 1)
        rows.append(row)
        if options.csv:
            for timing in row.timings:
                record(timing, options.csv)
        if not options.json:
            print(_line(row, device), flush=True)
    if options.json:
        print(json.dumps([dataclasses.asdict(row, dict_factory=_without_nan) for row in rows], indent=1))
    return int(any(row.mismatch for row in rows))


def _chosen_workloads(options: Bench, device: torch.device) -> list[Workload]:
    if options.model:
        return suite.detector_workloads(options.model)
    return suite.select(suite.workloads(Inputs()), device, quick=options.quick, only=options.only, ops=options.op)


def _check_and_time(workload: Workload, device: torch.device, seconds: float) -> _Row:
    case = workload.case(device)
    mismatch = None
    try:
        case.check()
    except AssertionError as error:
        mismatch = " ".join(str(error).split())
    paths = [OPS[op].describe(OPS[op].usual_choice(device), device) for op in workload.kernels]
    row = _Row(workload.op, workload.name, " + ".join(dict.fromkeys(paths)) or "PyTorch", mismatch)
    if mismatch is None:
        contenders = [warm_up(case, name, device) for name in list(case.providers)[:2]]
        row.timings = measure(workload, case, contenders, device, seconds)
    return row


def _print_header(device: torch.device) -> None:
    print(f"{device_name(device)}; {versions()}")
    print("Median times, taken in turn. Each row's result is checked against its baseline's first.\n")
    times = _TIMES.format("ours, ms", "baseline, ms", "ratio")
    if device.type == "cuda":
        times += _TIMES.format("as a graph", "baseline", "ratio")
    print(_NAMES.format("op", "workload") + times + _CODE.format("baseline", "ours ran"))


def _line(row: _Row, device: torch.device) -> str:
    names = _NAMES.format(row.op, row.workload)
    if row.mismatch:
        return f"{names}MISMATCH: {row.mismatch}"
    times = _compared(*[timing.median_ms for timing in row.timings])
    if device.type == "cuda":
        times += _compared(*[timing.replay_ms for timing in row.timings])
    baseline = row.timings[1].provider if len(row.timings) > 1 else ""
    return names + times + _CODE.format(baseline, row.ours_ran)


def _compared(ours: float | None, baseline: float | None = None) -> str:
    ratio = f"{baseline / ours:.1f}x" if ours and baseline else ""
    return _TIMES.format(*["" if value is None else f"{value:.3f}" for value in (ours, baseline)], ratio)


def _without_nan(items: list[tuple[str, object]]) -> dict[str, object]:
    """JSON has no NaN."""
    return {name: None if isinstance(value, float) and math.isnan(value) else value for name, value in items}
