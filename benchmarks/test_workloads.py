"""The same workloads under pytest-benchmark: `pytest benchmarks -k criterion`, or `-m quick`."""

import pytest
from run import all_workloads

from fastdetr.bench.measure import synchronised
from fastdetr.runtime.devices import pick_device

DEVICE = pick_device()
WORKLOADS = [pytest.param(w, id=f"{w.op} {w.name}", marks=[pytest.mark.quick] * w.quick) for w in all_workloads(DEVICE)]


@pytest.mark.parametrize("side", [0, 1], ids=["ours", "baseline"])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_workload(benchmark, workload, side):
    case = workload.case(DEVICE)
    if side >= len(case.providers):
        pytest.skip("this workload has no baseline")
    case.check()
    call = synchronised(list(case.providers.values())[side](), DEVICE)
    for _ in range(3 if DEVICE.type == "cuda" else 1):
        call()
    benchmark.group = f"{workload.op} {workload.name}"
    benchmark(call)
