from fastdetr.bench import suite
from fastdetr.bench.inputs import Inputs
from fastdetr.bench.measure import device_name, measure, record, versions
from fastdetr.cli.options import Bench
from fastdetr.ops.registry import OPS
from fastdetr.runtime.devices import pick_device

_ROW = "{:<18}{:<32}{:>10}{:>13}{:>8}  {:<19}{}"


def run(options: Bench) -> int:
    device = pick_device(options.device)
    only = f"^detector {'.*' if options.model == 'all' else options.model}$" if options.model else options.only
    workloads = suite.select(
        suite.detector_workloads() if options.model else suite.workloads(Inputs()),
        device,
        options.quick and not options.model,
        only,
    )
    print(f"{device_name(device)}; {versions()}")
    print("Median times. Each row's result is checked against its baseline's first.\n")
    print(_ROW.format("op", "workload", "ours, ms", "baseline, ms", "ratio", "baseline", "ours ran"))
    failures = 0
    for workload in workloads:
        case = workload.case(device)
        try:
            case.check()
        except AssertionError as error:
            failures += 1
            print(f"{workload.op:<18}{workload.name:<32}MISMATCH: {' '.join(str(error).split())}", flush=True)
            continue
        ours, *baseline = timings = [
            measure(workload, case, name, device, 0.3 if options.quick else 1) for name in list(case.providers)[:2]
        ]
        compared = [(f"{b.median_ms:.3f}", f"{b.median_ms / ours.median_ms:.1f}x", b.provider) for b in baseline] or [
            ("", "", "")
        ]
        ran = (
            " + ".join(dict.fromkeys(OPS[op].describe(OPS[op].usual_choice(device), device) for op in workload.kernels))
            or "PyTorch"
        )
        print(_ROW.format(workload.op, workload.name, f"{ours.median_ms:.3f}", *compared[0], ran), flush=True)
        for timing in timings if options.csv else ():
            record(timing, options.csv)  # type: ignore[arg-type]
    return int(failures > 0)
