"""Values for torch's ops. Each CUDA kernel is wrapped in the dispatcher, which holds in every thread and changes
nothing above it: the real kernel runs first, and then the op's CPU kernel, on aliases of the same memory."""

import functools
import warnings

import torch

from simulated_gpu import device, graphs, missing_libraries
from simulated_gpu.device import Alias
from simulated_gpu.host_versions import HOST_VERSIONS

_library = torch.library.Library("aten", "IMPL")
_vision_library = torch.library.Library("torchvision", "FRAGMENT")
# Their composite kernels launch work themselves.
_ALSO_WRAPPED = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
# These launch nothing. Views are left alone too.
_NOT_WRAPPED = ("aten::empty", "aten::record_stream", "aten::is_set_to", "aten::_fused_sdp_choice")
# `2 ** x` calls this with a kind of tensor that torch cannot hand to Python.
_NOT_WRAPPED += ("aten::pow.Tensor_Tensor_out",)


def install():
    missing_libraries.install()
    graphs.install()
    _wrap_all("aten::", _library)


def install_torchvision():
    _wrap_all("torchvision::", _vision_library)


def _wrap_all(prefix, library):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of any kernel that is overridden
        for name in torch._C._dispatch_get_all_op_names():
            if not name.startswith(prefix) or name.startswith(_NOT_WRAPPED):
                continue
            if name in _ALSO_WRAPPED or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA"):
                kernel = Kernel(name)
                if not kernel.op.is_view and torch.Tag.inplace_view not in kernel.op.tags:
                    library.impl(kernel.op, kernel, "CUDA", with_keyset=True)


class Kernel:
    """One op's CUDA kernel, with values."""

    def __init__(self, name):
        namespace, _, overload_name = name.partition("::")
        self.name, _, overload = overload_name.partition(".")
        self.op = getattr(getattr(getattr(torch.ops, namespace), self.name), overload or "default")
        self.real = torch.library.get_kernel(self.op, "CUDA")

    @functools.cached_property
    def parameters(self):
        return {parameter.name: parameter for parameter in self.op._schema.arguments}

    @functools.cached_property
    def written(self):
        return [name for name, each in self.parameters.items() if each.alias_info and each.alias_info.is_write]

    @functools.cached_property
    def is_random(self):
        return torch.Tag.nondeterministic_seeded in self.op.tags and "backward" not in self.name

    @functools.cached_property
    def has_dynamic_shape(self):
        # Indexing by a mask calls nonzero.
        calls_nonzero = self.name in ("index", "masked_select")
        return self.name == "nms" or (torch.Tag.dynamic_output_shape in self.op.tags and not calls_nonzero)

    def __call__(self, keyset, *args, **kwargs):
        arguments = dict(zip(self.parameters, args, strict=False)) | kwargs
        # The dispatcher hands over `x + 1` with a plain number, but will not take one back.
        numbers = [name for name, value in arguments.items() if self._is_wrapped_number(name, value)]
        if numbers:
            dtype = torch.result_type(device.tensors_in(arguments)[0], arguments[numbers[0]])
            real = functools.partial(self._real, keyset, arguments | dict.fromkeys(numbers, _host_one(dtype)))
            arguments |= {name: _host_scalar(arguments[name]) for name in numbers}
        else:
            real = functools.partial(self._real, keyset, arguments)
        if self.has_dynamic_shape:
            return self._with_dynamic_shape(real, arguments)
        if device.thread.is_launching:
            return real()
        if self.name == "fill_":
            graphs.note_fill(arguments["value"])

        draw = graphs.Draw(self.name, arguments) if self.is_random else None
        results, launches = device.launch(real)
        if not launches:
            return results
        stream = self._tally(launches, arguments, results)
        if device.thread.skips_values:
            return results
        if not all(map(device.holds_values, device.tensors_in((arguments, results)))):
            device.zero(self._overwritten(arguments, results), stream)
            return results
        step = functools.partial(
            self._step, device.aliased(arguments, stream), device.aliased(results, stream), draw and draw.finish()
        )
        number = device.submit(step, stream)
        return number if isinstance(results, int | float | complex) else results

    def _is_wrapped_number(self, name, value):
        return isinstance(value, int | float | complex) and isinstance(self.parameters[name].type, torch.TensorType)

    def _real(self, keyset, arguments):
        if self.name in missing_libraries.LAUNCHES:
            return missing_libraries.LAUNCHES[self.name](**arguments)
        # Some schemas name an argument `self`, or `from`.
        positional = [value for name, value in arguments.items() if not self.parameters[name].kwarg_only]
        keywords = {name: value for name, value in arguments.items() if self.parameters[name].kwarg_only}
        return self.real.call_boxed(keyset, *positional, **keywords)

    def _tally(self, launches, arguments, results):
        """Counts the call, and returns its stream."""
        overwritten = self._overwritten(arguments, results)
        read = [tensor for tensor in device.tensors_in(arguments) if not any(tensor is each for each in overwritten)]
        changed = device.tensors_in([arguments.get(name) for name in self.written])
        written = {id(tensor): tensor for tensor in overwritten + changed}.values()
        on_device = [tensor for tensor in (*read, *written) if tensor.is_cuda]
        stream = device.current_stream(on_device[0].device)
        device.tally(self.name, launches, on_device, stream)
        return stream

    def _overwritten(self, arguments, results):
        """The tensors that the op writes without reading them."""
        if self.name == "_foreach_copy_":
            return arguments["self"]
        if not self.written or self.name in ("copy_", "fill_", "zero_"):
            return device.tensors_in(results)
        return device.tensors_in([arguments.get(name) for name in self.written if self.parameters[name].is_out])

    def _step(self, arguments, results, make_generator):
        arguments = device.mapped(arguments, Alias, Alias.tensor)
        values = self._on_host(arguments, make_generator and make_generator())
        for alias, value in zip(device.leaves(results), device.leaves(values), strict=False):
            is_new = isinstance(alias, Alias) and not (self.written and self.op._schema.returns[0].alias_info)
            if is_new and value is not None and value.numel() and alias.shape.numel():
                alias.tensor().copy_(value.reshape(alias.shape))
        return None if isinstance(values, torch.Tensor | list | tuple) else values

    def _on_host(self, arguments, generator=None):
        """Computes the op on CPU tensors."""
        given = arguments
        if self.name != "copy_" and "generator" not in self.parameters:
            arguments = device.mapped(given, torch.Tensor, device.widened)
            arguments = device.mapped(arguments, torch.dtype, _widened_dtype)
        arguments = device.mapped(arguments, torch.device, lambda _: torch.device("cpu"))
        if generator is not None:
            arguments["generator"] = generator
        if "half_to_float" in arguments:
            arguments["half_to_float"] = False
        values = HOST_VERSIONS.get(self.name, self.op)(**arguments)
        for name in self.written:
            targets, computed = device.tensors_in(given.get(name)), device.tensors_in(arguments.get(name))
            for target, value in zip(targets, computed, strict=True):
                if target is not value:
                    target.copy_(value)
        return values

    def _with_dynamic_shape(self, real, arguments):
        """The values come first here, since they decide what the real kernel allocates."""
        inputs = {name: value for name, value in arguments.items() if name not in self.written}
        stream = device.current_stream(device.tensors_in(inputs)[0].device)
        aliases = device.aliased(inputs, stream)
        functional = self if not self.written else Kernel(self.op._schema.name)

        def compute():
            return device.tensors_in(functional._on_host(device.mapped(aliases, Alias, Alias.tensor)))

        def store():
            for target, value in zip(targets, compute(), strict=True):
                target.tensor().copy_(value)

        # Only a call that is told its size, and so makes no wait, gets through a capture.
        values = None if device.tape_of(stream) else device.run_now(compute)
        results, launches = device.launch(real, expected_count=len(values[0]) if values else 0)
        for result, value in zip(device.tensors_in(results), values or (), strict=False):
            if result.shape != value.shape:
                device.launch(functools.partial(result.resize_, value.shape))
        if launches:
            self._tally(launches, arguments, results)
        targets = device.aliased(device.tensors_in(results), stream)
        if all(map(device.holds_values, device.tensors_in(results))):
            device.submit(store, stream)
        return results


def _widened_dtype(dtype):
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _host_one(dtype):
    """Stands for a number in the real kernel, which needs only its type."""
    return torch.ones((), dtype=dtype, device="cpu")


def _host_scalar(number):
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
