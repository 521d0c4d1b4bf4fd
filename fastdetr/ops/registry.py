"""The record of an op, and the one place that chooses which of its versions a call runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

import torch

from fastdetr.ops.machinery import first_use
from fastdetr.ops.machinery.checks import compare_with_reference
from fastdetr.ops.machinery.samples import Draw, Sample
from fastdetr.ops.machinery.validation import unsupported_dtype
from fastdetr.runtime.backends import current_backend
from fastdetr.runtime.installation import why_no_extension, why_no_triton
from fastdetr.runtime.log import warn_once

Inputs = TypeVar("Inputs", bound=tuple)
Result = TypeVar("Result")
OPS: dict[str, "Op"] = {}


class Choice(NamedTuple):
    """Which version of an op runs, and why it is not a faster one."""

    path: Literal["kernel", "cpu", "fallback", "reference"]
    reason: str = ""


def _first_dtype(inputs: tuple) -> str:
    return str(inputs[0].dtype).removeprefix("torch.")


def _declines_by_dtype(inputs: tuple) -> str | None:
    return unsupported_dtype(inputs[0])


def _never(inputs: tuple) -> str | None:
    return None


@dataclass(kw_only=True, eq=False)
class Op(Generic[Inputs, Result]):
    """An op's versions, which all take the same `Inputs`: a NamedTuple whose first field is a tensor.

    Making the record enters it in `OPS`, and so in `doctor`, the first-use check, the compile checks and tuning.
    Calling it runs the version that suits the backend and the inputs.

    Attributes:
        name: The op's name everywhere.
        reference: The plain formula. It runs on any device and in fp64.
        kernel: The GPU kernel.
        samples: Lists the op's table of sample inputs.
        gradients: The fields of `Inputs` that get a gradient.
        cpu: The version tuned for a CPU, if one pays.
        cpu_is_native: Whether `cpu` is in the C++ extension and registered with torch. Otherwise it is Python that
            may look at values, and torch.compile gets the fallback instead.
        fallback: What `auto` runs without the kernel, if PyTorch has something faster than the reference.
        fallback_name: What to call that in reports.
        declines: Says why the kernel cannot take these inputs, or returns None.
        fallback_is_faster: Says why `auto` should prefer the fallback for these inputs, or returns None.
        variant: Names the form of the kernel that these inputs need. Each is checked on its own first use.
        language: What the kernel is written in.
        why_no_kernel: Says why this installation cannot run the kernel on a device, or returns None.
    """

    name: str
    reference: Callable[[Inputs], Result]
    kernel: Callable[[Inputs], Result]
    samples: Callable[[], Iterable[Sample]]
    gradients: tuple[str, ...] = ()
    cpu: Callable[[Inputs], Result] | None = None
    cpu_is_native: bool = False
    fallback: Callable[[Inputs], Result] | None = None
    fallback_name: str = "PyTorch"
    declines: Callable[[Inputs], str | None] = _declines_by_dtype
    fallback_is_faster: Callable[[Inputs], str | None] = _never
    variant: Callable[[Inputs], str] = _first_dtype
    language: str = "Triton"
    why_no_kernel: Callable[[torch.device], str | None] = why_no_triton

    def __post_init__(self) -> None:
        OPS[self.name] = self

    def __call__(self, inputs: Inputs) -> Result:
        path = _path(self.name, *self._situation(inputs))
        return getattr(self, path)(inputs)

    def choose(self, inputs: Inputs) -> Choice:
        """Returns the choice that a call with these inputs makes. Under `fused`, raises if that is not the kernel."""
        return self._choose(*self._situation(inputs))

    def describe(self, choice: Choice, device: torch.device) -> str:
        """Names the code that a choice runs, for people."""
        if choice.path == "kernel" and device.type == "cpu":
            return "C++" if self.language == "CUDA" else "Triton interpreter"
        if choice.path == "kernel":
            return self.language
        if choice.path == "cpu":
            return "C++" if self.cpu_is_native else "tuned PyTorch"
        return self.fallback_name if choice.path == "fallback" else "reference"

    def has_kernel(self, device: torch.device) -> bool:
        """Whether the op's first sample would run the kernel on the device, under the current backend."""
        if self.why_no_kernel(device):
            return False
        return self.usual_choice(device).path == "kernel"

    def usual_choice(self, device: torch.device) -> Choice:
        """The choice for the op's first sample on the device."""
        return self.choose(self.small_samples()[0].make(Draw(device)))

    def small_samples(self, variant: str | None = None) -> list[Sample]:
        """The samples that are quick to check; with `variant`, only those that run that form of the kernel."""
        small = [sample for sample in self.samples() if not sample.large]
        return [sample for sample in small if variant in (None, self.variant_of(sample))]

    def variant_of(self, sample: Sample) -> str:
        """The form of the kernel that a sample runs."""
        return self.variant(sample.make(Draw(torch.device("meta"))))

    def check_kernel(self, device: torch.device, variant: str) -> None:
        """Raises unless the kernel agrees with the reference on every small sample of the variant."""
        samples = self.small_samples(variant)
        if not samples:
            raise LookupError(f"{self.name} has no sample for {variant}")
        for sample in samples:
            compare_with_reference(self.kernel, self.reference, sample, self.gradients, device)

    def _situation(self, inputs: Inputs) -> tuple[str, torch.device, str, str | None, str | None, bool]:
        """All that the choice depends on, as constants that torch.compile can guard."""
        return (
            current_backend(),
            inputs[0].device,
            self.variant(inputs),
            self.declines(inputs),
            self.fallback_is_faster(inputs),
            torch.compiler.is_compiling(),
        )

    def _choose(
        self, backend: str, device: torch.device, variant: str, declined: str | None, slower: str | None, traced: bool
    ) -> Choice:
        if backend == "reference":
            return Choice("reference", "the backend is reference")
        if backend == "fused":
            obstacle = self.why_no_kernel(device) or declined
            if obstacle:
                raise RuntimeError(f"the fused backend cannot run {self.name} on {device}: {obstacle}")
            return Choice("kernel")
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            return self._without_kernel("an exported model must run without fastdetr")
        if device.type == "cpu":
            return self._choose_on_cpu(traced)
        if slower:
            return self._without_kernel(slower)
        obstacle = self.why_no_kernel(device) or declined
        obstacle = obstacle or first_use.why_unproven(self.name, variant, device, self.check_kernel)
        if obstacle:
            warn_once(f"{self.name} runs without its kernel on {device}: {obstacle}")
            return self._without_kernel(obstacle)
        return Choice("kernel")

    def _choose_on_cpu(self, traced: bool) -> Choice:
        if self.cpu is None:
            return self._without_kernel("")
        if not self.cpu_is_native:
            return self._without_kernel("the compiler tunes plain code itself") if traced else Choice("cpu")
        obstacle = why_no_extension()
        if obstacle:
            warn_once(f"{self.name} runs without its C++ version: {obstacle}")
            return Choice("reference", obstacle)
        return Choice("cpu")

    def _without_kernel(self, reason: str) -> Choice:
        return Choice("reference" if self.fallback is None else "fallback", reason)


@torch.compiler.assume_constant_result
def _path(
    name: str, backend: str, device: torch.device, variant: str, declined: str | None, slower: str | None, traced: bool
) -> str:
    return OPS[name]._choose(backend, device, variant, declined, slower, traced).path
