"""Limits on what the compiled code and a training step hold. `python tests/gpu_code/counts.py` prints the counts."""

import json

import counts
import machine_code
import pytest
import simulated_gpu
from simulated_gpu.relay import why_no_simulator

from fastdetr import _native

RECORDED = json.loads(counts.RECORDED.read_text())
GROWTH_ALLOWED = 1.05
# The kernels that have no aligned runs of 16-bit values to load, and why.
SCALAR_READERS = {
    "deformable_attention_forward": "one weight for each point",
    "fold_weights_kernel": "it transposes",
    "mask_cost_parts": "it samples masks at points",
    "mask_loss_forward": "it samples masks at points",
    "uncertain_points_kernel": "it samples masks at points",
    "match_cost_kernel": "rows of any number of classes",
    "set_loss_forward": "rows of any number of classes",
    "set_loss_backward": "rows of any number of classes",
}
with_recorded_triton = pytest.mark.skipif(
    counts.triton_version() != RECORDED["triton"], reason=f"the limits are those of Triton {RECORDED['triton']}"
)


def kernels_with(count, among=""):
    samples = {sample: kernels for sample, kernels in counts.kernel_counts().items() if among in sample}
    assert samples
    return {(sample, kernel["kernel"]) for sample, kernels in samples.items() for kernel in kernels if kernel[count]}


def test_no_wgmma_is_serialised():
    assert not kernels_with("serialised")


def test_no_hot_code_loads_16_bits_at_a_time():
    assert {kernel for _, kernel in kernels_with("loads_of_16_bits")} <= set(SCALAR_READERS)


@with_recorded_triton
@pytest.mark.parametrize(("sample", "limit"), [("encoder", 42), ("heads of 24", 42), ("attn_mask", 55)])
def test_attentions_instructions_per_score(sample, limit):
    kernels = counts.kernel_counts()[f"attention: {sample} (bfloat16, heads to 32)"]
    assert 30 < counts.per_score(kernels) <= limit


@with_recorded_triton
def test_no_kernel_has_grown():
    advice = "if that is meant, run `python tests/gpu_code/counts.py --record`"
    for sample, present in counts.instructions().items():
        recorded = RECORDED["instructions"].get(sample, [])
        assert len(present) == len(recorded), f"{sample} launches other kernels than it did; {advice}"
        for now, before in zip(present, recorded, strict=True):
            assert 0 < now <= GROWTH_ALLOWED * before, f"{sample} went from {recorded} to {present}; {advice}"


@pytest.mark.skipif(not _native.has_cuda, reason="the extension was built without nvcc")
def test_the_solver_knows_which_memory_each_access_is_in():
    assert counts.solver_generic_accesses() == 0


def test_the_launches_and_bytes_of_a_training_step():
    if simulated_gpu.ACTIVE or why_no_simulator():
        pytest.skip("it starts a simulated GPU of its own")
    step = counts.step_counts("fastdetr")
    assert 0 < step["in_graph"] <= step["launches"] <= 1175, step["by_name"]
    assert step["bytes"] <= 9.5e9 and step["waits"] == 0, step["by_name"]


def test_hot_code_is_the_shortest_way_round_a_loop():
    lines = ["MOV R0", "LDG.E.128 R4", "@P0 BRA 0x40", "LDG.E.U16 R8", "MUFU.EX2 R1", "@P1 BRA 0x10", "EXIT"]
    code = machine_code.parse("\n".join(f"/*{16 * index:04x}*/ {line} ;" for index, line in enumerate(lines)))
    assert machine_code.hot_code(code) == ["LDG.E.128", "BRA", "MUFU.EX2", "BRA"]
    assert machine_code.narrow_loads(instruction.opcode for instruction in code) == 1
