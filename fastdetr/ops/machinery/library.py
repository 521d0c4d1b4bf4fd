"""Turns a launcher into a PyTorch op, and a forward and a backward launcher into a differentiable one.

A launcher takes an op's arguments and then its outputs, which it fills. The outputs come from an `allocate`
function, which is also the op's shape rule and gives its schema:

    @launched_by("scale", "fastdetr.kernels.scale.forward")
    def _forward(inputs: Inputs) -> Tensor:
        return inputs.values.new_empty(inputs.values.shape)

A first argument that is a NamedTuple counts as its fields.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.fx.experimental.proxy_tensor import get_proxy_mode

Arguments = ParamSpec("Arguments")
Outputs = TypeVar("Outputs")
_library = torch.library.Library("fastdetr", "DEF")
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def _is_traced(tensor: Tensor) -> bool:
    """Compilers and tracers must see the registered op. Eager calls skip the dispatcher, which costs more than
    a small kernel's launch."""
    return torch.compiler.is_compiling() or type(tensor) not in _PLAIN_TENSORS or get_proxy_mode() is not None


class Launch(Generic[Arguments, Outputs]):
    """A launcher with its shape rule, registered as `torch.ops.fastdetr.<name>`.

    Attributes:
        names: The registered op's arguments.
        op: The registered op.
    """

    def __init__(self, name: str, launcher: str | Callable[..., None], allocate: Callable[Arguments, Outputs]) -> None:
        self._launcher_source = launcher
        self._allocate: Callable[..., Any] = allocate
        signature = inspect.signature(allocate)
        first, *others = signature.parameters.values()
        self._fields = first.annotation if hasattr(first.annotation, "_fields") else None
        leading = inspect.signature(self._fields).parameters.values() if self._fields else [first]
        parameters = [parameter.replace(default=parameter.empty) for parameter in (*leading, *others)]
        self.names = [parameter.name for parameter in parameters]

        def shape_rule(*flat: Any) -> Any:
            return self._allocate(*self._grouped(flat))

        shape_rule.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        schema = torch.library.infer_schema(shape_rule, mutates_args=())
        _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fastdetr::{name}", shape_rule, lib=_library)
        self.op = getattr(torch.ops.fastdetr, name).default

    def __call__(self, *arguments: Any) -> Outputs:
        flat = (*arguments[0], *arguments[1:]) if self._fields else arguments
        return self.dispatch(*flat)

    def dispatch(self, *flat: Any) -> Outputs:
        """Runs on the registered op's arguments, through the dispatcher only if something is tracing."""
        return self.op(*flat) if _is_traced(flat[0]) else self.run(*flat)

    def run(self, *flat: Any) -> Outputs:
        """Allocates the outputs and launches, on the device of the first argument."""
        arguments = self._grouped(flat)
        outputs = self._allocate(*arguments)
        with torch.cuda.device_of(flat[0]):
            self._launcher(*arguments, *as_tuple(outputs))
        return outputs

    @functools.cached_property
    def _launcher(self) -> Callable[..., None]:
        """Imported on first use, because Triton may be missing."""
        source = self._launcher_source
        return pkgutil.resolve_name(source) if isinstance(source, str) else source

    def _grouped(self, flat: Sequence[Any]) -> Sequence[Any]:
        if self._fields is None:
            return flat
        count = len(self._fields._fields)
        return self._fields(*flat[:count]), *flat[count:]


def launched_by(
    name: str, launcher: str | Callable[..., None]
) -> Callable[[Callable[Arguments, Outputs]], Launch[Arguments, Outputs]]:
    """Decorates an `allocate` function. `launcher` is a function, or its dotted path if importing it needs Triton."""
    return lambda allocate: Launch(name, launcher, allocate)


def as_tuple(outputs: Any) -> tuple[Tensor, ...]:
    """One output, or several, as a tuple."""
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def differentiable(
    forward: Launch[..., Outputs],
    backward: Launch,
    *,
    outputs: Sequence[str],
    gradients: Sequence[str | tuple[str, ...]],
) -> Callable[[Any], Outputs]:
    """Joins two launches into a function of the forward one's `Inputs` that autograd can differentiate once.

    The backward launch asks for what it needs by the names of its arguments, and only that is saved: any input,
    any output, `grad_<output>`, or the boolean `<input>_needs_grad`. Outputs whose gradient it does not ask for
    are not differentiable.

    Args:
        forward: The forward launch.
        backward: The backward launch.
        outputs: A name for each of the forward launch's outputs.
        gradients: For each of the backward launch's outputs, the input whose gradient it is, or all such inputs.
    """
    known = [*forward.names, *outputs]
    wanted = [(name, known.index(name)) for name in backward.names if name in known]
    flags = [(f"{name}_needs_grad", place) for place, name in enumerate(forward.names)]
    flags = [(name, place) for name, place in flags if name in backward.names]
    constant_outputs = [place for place, name in enumerate(outputs) if f"grad_{name}" not in backward.names]
    receivers = [(names,) if isinstance(names, str) else names for names in gradients]
    routes = [(result, forward.names.index(name)) for result, names in enumerate(receivers) for name in names]

    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        results = as_tuple(output)
        values = (*inputs, *results)
        ctx.named = {name: values[place] for name, place in wanted}
        ctx.tensor_names = [name for name, value in ctx.named.items() if isinstance(value, Tensor)]
        ctx.save_for_backward(*[ctx.named.pop(name) for name in ctx.tensor_names])
        ctx.mark_non_differentiable(*[results[place] for place in constant_outputs])
        # Zeros for the constant outputs would cost a launch each.
        ctx.set_materialize_grads(len(outputs) - len(constant_outputs) > 1)

    def gradients_of_inputs(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_inputs: list[Tensor | None] = [None] * len(forward.names)
        if all(grad is None for grad in grad_outputs):
            return tuple(grad_inputs)
        named = ctx.named | dict(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        named |= {f"grad_{name}": grad for name, grad in zip(outputs, grad_outputs, strict=True)}
        named |= {name: ctx.needs_input_grad[place] for name, place in flags}
        results = as_tuple(backward.dispatch(*[named[name] for name in backward.names]))
        for result, place in routes:
            if ctx.needs_input_grad[place]:
                grad_inputs[place] = results[result]
        return tuple(grad_inputs)

    refusing_a_second_derivative = once_differentiable(gradients_of_inputs)

    def differentiate(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        # The guard costs host time, and has something to do only under `create_graph`.
        if torch.is_grad_enabled():
            return refusing_a_second_derivative(ctx, *grad_outputs)
        return gradients_of_inputs(ctx, *grad_outputs)

    def run_and_remember(ctx: Any, *flat: Any) -> Outputs:
        output = forward.run(*flat)
        remember(ctx, flat, output)
        return output

    torch.library.register_autograd(forward.op, differentiate, setup_context=remember, lib=_library)
    methods = {"forward": staticmethod(run_and_remember), "backward": staticmethod(differentiate)}
    eager: Any = type(forward.op.name().removeprefix("fastdetr::"), (torch.autograd.Function,), methods)

    def call(inputs: Any) -> Outputs:
        if _is_traced(inputs[0]):
            return forward.op(*inputs)
        if torch.is_grad_enabled():
            return eager.apply(*inputs)
        return forward.run(*inputs)

    return call
