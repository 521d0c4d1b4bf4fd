import pytest
import torch
from deformable_cases import Problem, assert_matches_oracle, problems, run
from helpers import DEVICE, KERNEL_DTYPES
from hypothesis import given, settings

import fastdetr
from fastdetr import _native, ops
from fastdetr.cpu import deformable_attention as cpu

SMALL = {"shapes": [(4, 7), (3, 2)], "counts": [2, 1], "queries": 5}
forms = pytest.mark.parametrize("reference_size", [0, 2, 4])
samplings = pytest.mark.parametrize("sampling", ["bilinear", "discrete"])


@pytest.fixture(params=["reference", "C++", "kernel"])
def device(request):
    """Runs the test through one version of the op, and gives that version's device."""
    with fastdetr.backend({"reference": "reference", "C++": "auto", "kernel": "fused"}[request.param]):
        yield torch.device("cpu") if request.param == "C++" else DEVICE


def check(problem, dtype=torch.float32, device="cpu"):
    tensors = problem.tensors(dtype, device)
    results = run(problem.ours, tensors)
    assert [result.dtype for result in results] == [dtype, *(tensor.dtype for tensor in tensors)]
    assert_matches_oracle(problem, tensors, results)


@given(problems())
def test_the_reference_is_exact_in_fp64(problem):
    tensors = [tensor.double() for tensor in problem.tensors()]
    assert_matches_oracle(problem, tensors, run(problem.ours, tensors))


@pytest.mark.parametrize("instruction_set", _native.cpu_instruction_sets())
@settings(max_examples=50)
@given(problem=problems())
def test_cpp_matches_the_oracle(instruction_set, problem):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "cpu_instruction_set", lambda: instruction_set)
        check(problem)


@settings(max_examples=8)
@given(problems(most_levels=3, most_points=3, most_heads=2))
def test_the_kernels_match_the_oracle(problem):
    with fastdetr.backend("fused"):
        check(problem, device=DEVICE)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_match_the_oracle_on_a_gpu_under_the_default_backend(dtype):
    check(Problem(**SMALL, head_dim=28, reference_size=4, layout="head-major"), dtype, "cuda")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reference_size", [0, 2])
def test_16_bit_values_keep_fp32_locations_and_sums(device, dtype, reference_size):
    if fastdetr.runtime.backends.current_backend() == "fused" and dtype not in KERNEL_DTYPES:
        pytest.skip("Triton's interpreter computes bf16 wrongly")
    with torch.autocast(device.type, dtype):
        check(Problem([(2, 700)], [2], queries=5, reference_size=reference_size), dtype, device)


@pytest.mark.usefixtures("unwritten_is_nan")
@forms
def test_every_result_is_written(device, reference_size):
    """Deterministic algorithms also select the kernel's fixed-point sums."""
    check(Problem(**SMALL, head_dim=12, reference_size=reference_size), device=device)


@pytest.mark.usefixtures("unwritten_is_nan")
@pytest.mark.parametrize("magnitude", [1e-30, 1, 1e30, torch.inf])
def test_repeatable_sums_ignore_the_order_of_queries_at_any_magnitude(magnitude):
    problem = Problem([(2, 2)], [2], batch=1, queries=32, heads=1)
    value, locations, _ = problem.tensors(device=DEVICE)
    weights = torch.full_like(locations[..., 0], 0.5)
    grad = torch.randint(-8, 9, (1, 32, 16)).to(DEVICE) / 8 * (2.0 ** torch.tensor(magnitude).log2().round())

    def value_gradient(backend, order):
        with fastdetr.backend(backend):
            output = problem.ours(value.requires_grad_(), locations[:, order], weights)
        return torch.autograd.grad(output, value, grad[:, order])[0]

    ours = value_gradient("fused", torch.arange(32))
    if magnitude == torch.inf:
        assert not ours.isfinite().any()
        return
    assert torch.equal(ours, value_gradient("fused", torch.randperm(32)))
    torch.testing.assert_close(ours, value_gradient("reference", torch.arange(32)), rtol=0, atol=1e-5 * magnitude)


def test_cpp_gives_the_same_bits_on_any_number_of_threads_and_in_any_batch():
    problem = Problem([(9, 11), (5, 6)], [4, 4], batch=2, queries=700, heads=1, reference_size=2)
    tensors = problem.tensors()
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        first = run(problem.ours, tensors)
        torch.set_num_threads(5)
        again = run(problem.ours, tensors)
        alone = run(problem.ours, [tensor[:1] for tensor in tensors])
    finally:
        torch.set_num_threads(before)
    for results in zip(first, again, alone, strict=True):
        assert torch.equal(results[0], results[1]) and torch.equal(results[0][:1], results[2])


@samplings
@pytest.mark.parametrize("reference_size", [0, 2])
def test_a_location_that_is_not_finite_gives_only_its_head_nan(device, sampling, reference_size):
    problem = Problem(**SMALL, sampling=sampling, reference_size=reference_size)
    tensors = problem.tensors(device=device)
    clean = problem.ours(*tensors).unflatten(2, (2, -1))
    tensors[1][0, 1, 0, 0, 0] = torch.nan
    tensors[1][0, 2, 1, 2, 1] = torch.inf
    tensors[1][1, 4, 1, 1, 0] = -torch.inf
    clean[0, 1, 0] = clean[0, 2, 1] = clean[1, 4, 1] = torch.nan
    output, _, _, grad_weights, *_ = run(problem.ours, tensors)
    torch.testing.assert_close(output, clean.flatten(2), equal_nan=True)
    assert grad_weights[1, :4].isfinite().all()


@samplings
def test_huge_locations_are_off_the_map(device, sampling):
    problem = Problem(**SMALL, sampling=sampling)
    value, locations, weights = problem.tensors(device=device)
    far = locations.round() * 20 - 10
    torch.testing.assert_close(
        run(problem.ours, [value, far * 1e30, weights]), run(problem.ours, [value, far, weights])
    )


def test_a_nan_value_reaches_only_the_points_that_read_it(device):
    value = torch.ones(1, 9, 1, 16, device=device)
    value[0, 0] = torch.nan
    locations = torch.tensor([[0.2, 0.2], [-0.5, -0.5], [0.8, 0.8]], device=device).view(1, 3, 1, 1, 2)
    output = ops.deformable_attention(value, [(3, 3)], locations, torch.ones_like(locations[..., 0]))
    torch.testing.assert_close(output[0, :, 0].cpu(), torch.tensor([torch.nan, 0, 1]), equal_nan=True)


def test_extreme_logits(device):
    problem = Problem(**SMALL, reference_size=2)
    tensors = problem.tensors(device=device)
    tensors[2][0] *= 1000
    tensors[2][1, :, :, 0] = -torch.inf
    assert_matches_oracle(problem, tensors, run(problem.ours, tensors))
    tensors[2][0, 0, 0, 1] = torch.nan
    assert problem.ours(*tensors).isnan().sum() == problem.head_dim


@pytest.mark.usefixtures("unwritten_is_nan")
@pytest.mark.parametrize("empty", [{"batch": 0}, {"queries": 0}])
def test_no_images_or_no_queries(device, empty):
    problem = Problem(**SMALL | empty, reference_size=4)
    output, grad_value, *_ = run(problem.ours, problem.tensors(device=device))
    assert output.shape == (problem.batch, problem.queries, 32) and (grad_value == 0).all()


def test_points_may_have_a_dimension_for_the_level():
    value, locations, weights = Problem([(4, 7), (3, 2)], [3, 3]).tensors()
    flat = ops.deformable_attention(value, [(4, 7), (3, 2)], locations, weights)
    nested = ops.deformable_attention(
        value, [[4, 7], [3, 2]], locations.unflatten(3, (2, 3)), weights.unflatten(3, (2, 3))
    )
    assert torch.equal(flat, nested)


@forms
def test_compiles_as_one_graph_for_all_sizes(reference_size):
    def attend(value, maps, *others):
        shapes = [level.shape for level in maps]
        if reference_size:
            return ops.deformable_attention_from_offsets(value, shapes, others[2], *others[:2])
        return ops.deformable_attention(value, shapes, *others)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shapes, queries in (("default", [(9, 7), (5, 6)], 11), ("fail_on_recompile", [(8, 13), (3, 10)], 23)):
        tensors = Problem(shapes, [2, 2], queries=queries, reference_size=reference_size).tensors()
        maps = [torch.empty(shape) for shape in shapes]
        with torch.compiler.set_stance(stance):
            results = run(lambda value, *others, maps=maps: compiled(value, maps, *others), tensors)
        expected = run(lambda value, *others, maps=maps: attend(value, maps, *others), tensors)
        torch.testing.assert_close(results, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shapes": [(4, 7), (3, 3)]}, "add up to 37 pixels, but value has 34"),
        ({"shapes": [(-4, -7), (3, 2)]}, "sides must be within"),
        ({"shapes": []}, r"\(height, width\) pair"),
        ({"value": torch.zeros(2, 34, 32)}, r"value must be \[B, S, M, D\]"),
        ({"value": torch.zeros(2, 34, 2, 16, dtype=torch.long)}, "value must be floating-point"),
        ({"value": torch.zeros(2, 34, 2, 16, device="meta")}, "offsets is on cpu, but value is on meta"),
        ({"offsets": torch.zeros(2, 5, 3, 3, 2)}, r"offsets must be \[2, Q, 2, P, 2\]"),
        ({"logits": torch.zeros(2, 5, 2, 4)}, "logits must have shape"),
        ({"points_per_level": None}, "3 points cannot be shared equally by 2 levels"),
        ({"points_per_level": [2, 2]}, "add up to 3"),
        ({"points_per_level": [4, -1]}, "positive counts"),
        ({"references": torch.zeros(2, 5, 3, 2)}, r"references must be \[2, 5, 2 or 1, 2 or 4\]"),
        ({"point_scales": torch.ones(2)}, "point_scales must have shape"),
        ({"point_scales": torch.ones(3, requires_grad=True)}, "point_scales gets no gradient"),
        ({"sampling": "nearest"}, "bilinear, discrete"),
    ],
)
def test_bad_input_is_named(change, message):
    tensors = Problem(**SMALL, reference_size=2).tensors()
    arguments = dict(zip(("value", "offsets", "logits", "references"), tensors, strict=True))
    arguments |= {"shapes": SMALL["shapes"], "points_per_level": SMALL["counts"]}
    with pytest.raises(ValueError, match=message):
        ops.deformable_attention_from_offsets(**arguments | change)
