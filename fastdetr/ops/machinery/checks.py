"""Runs one version of an op on a sample, and compares it with the reference."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdetr.ops.machinery.library import as_tuple
from fastdetr.ops.machinery.samples import TOLERANCES, Draw, Sample

Version = Callable[[Any], Any]
_CPU = torch.device("cpu")


class Mismatch(Exception):
    """A version of an op gave other numbers than the reference."""


def step_of(version: Version, inputs: Any, gradients: Sequence[str]) -> Callable[[], dict[str, Tensor]]:
    """Returns a call that runs the version forward and backward, and gives all outputs and gradients by name.

    Args:
        version: The op's kernel, CPU version or reference.
        inputs: The op's `Inputs`.
        gradients: The fields to differentiate by.
    """
    given = [name for name in gradients if getattr(inputs, name) is not None]
    leaves = {name: getattr(inputs, name).detach().requires_grad_() for name in given}
    inputs = inputs._replace(**leaves)
    # Drawn once, on the first call, so that later calls can be captured and timed.
    grad_outputs: list[Tensor] = []

    def step() -> dict[str, Tensor]:
        outputs = as_tuple(version(inputs))
        results = {f"output {place}": output.detach() for place, output in enumerate(outputs)}
        if not leaves:
            return results
        differentiable = [output for output in outputs if output.requires_grad]
        if not grad_outputs:
            draw = Draw(inputs[0].device)
            # Multiples of 1/8, which every dtype holds exactly.
            grad_outputs.extend(draw.integers(*out.shape, low=1, high=9).to(out.dtype) / 8 for out in differentiable)
        grads = torch.autograd.grad(differentiable, list(leaves.values()), grad_outputs, materialize_grads=True)
        return results | {f"the gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}

    return step


def compare_with_reference(
    version: Version,
    reference: Version,
    sample: Sample,
    gradients: Sequence[str],
    device: torch.device,
    *,
    captured: bool = False,
) -> None:
    """Raises Mismatch unless the version's outputs and gradients on the device are the reference's in fp64 on the CPU.

    With `captured`, a replay from a CUDA graph must agree as well.
    """
    gradients = gradients if sample.trains else ()
    expected = step_of(reference, _in_fp64(sample.make(Draw(_CPU))), gradients)()
    step = step_of(version, sample.make(Draw(device)), gradients)
    _compare(step(), expected, sample, sample.name)
    if captured:
        replayed = _replayed(lambda: step_of(version, sample.make(Draw(device)), gradients), device)
        _compare(replayed, expected, sample, f"{sample.name}, replayed from a graph")


def _in_fp64(inputs: Any) -> Any:
    widened = [value.double() if torch.is_tensor(value) and value.is_floating_point() else value for value in inputs]
    return type(inputs)(*widened)


def _replayed(make_step: Callable[[], Callable[[], dict[str, Tensor]]], device: torch.device) -> dict[str, Tensor]:
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        step = make_step()
        step()
        with torch.cuda.graph(graph, stream=stream):
            results = step()
        for result in results.values():
            result.zero_()  # or what the warm-up left at this address could pass for the replay's
        graph.replay()
        return {name: result.cpu() for name, result in results.items()}


def _compare(actual: dict[str, Tensor], expected: dict[str, Tensor], sample: Sample, case: str) -> None:
    for name, right in expected.items():
        ours = actual[name].cpu()
        if ours.shape != right.shape:
            raise Mismatch(f"on {case}, {name} has shape {tuple(ours.shape)} and not {tuple(right.shape)}")
        if right.numel() == 0:
            continue
        error = float((ours.double() - right.double()).abs().max())
        allowed = TOLERANCES[sample.precision] * float(right.abs().max()) if right.is_floating_point() else 0
        if not error <= allowed:  # written so that NaN fails
            raise Mismatch(f"on {case}, {name} is off by {error:.3g}, where {allowed:.3g} is allowed")
