import subprocess

import counts
import pytest

from fastdetr import _native

SHARED_MEMORY_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227}


@pytest.mark.parametrize("capability", SHARED_MEMORY_KB)
def test_every_config_fits_the_card(capability):
    report = counts.compile_report(capability)
    assert report["recompiled"] == []
    for kernel in report["kernels"]:
        assert kernel["shared"] <= SHARED_MEMORY_KB[capability] * 1024, kernel
        # The one kernel that prints keeps printf's arguments on its stack.
        assert kernel["stack"] <= (64 if kernel["name"] == "set_loss_finish" else 0), kernel
        if kernel["name"].startswith("deformable_attention"):
            corners_of_each_level = 4 * len(kernel["options"]["heights"])
            assert kernel["vector_loads"] >= corners_of_each_level, kernel
        if "PRECISION" in kernel["options"]:
            assert kernel["tensor_cores"] == (kernel["half"] or kernel["options"]["PRECISION"] == "tf32"), kernel


@pytest.mark.skipif(not _native.has_cuda, reason="the extension was built without nvcc")
def test_the_cuda_solver_spills_nothing():
    import triton

    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", _native.__file__], text=True)
    kernels = [line for line in usage.splitlines() if "REG:" in line]
    assert kernels and all("STACK:0" in line for line in kernels), usage
