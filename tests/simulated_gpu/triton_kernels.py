"""Values for Triton's kernels. Each is really compiled and launched, and then interpreted on the same addresses."""

import functools
import itertools
import types
from contextlib import ExitStack, contextmanager

import ml_dtypes
import numpy as np
import torch
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from simulated_gpu import device

# A launcher takes the grid, the stream, the function, two kinds of metadata and two hooks, and then the arguments.
_FIRST_ARGUMENT = 9
_NUMPY_TYPES = {tl.bfloat16: np.dtype(ml_dtypes.bfloat16)}


def install():
    real_init, real_launch, real_run = CudaLauncher.__init__, CudaLauncher.__call__, JITFunction.run

    def remember_source(launcher, source, metadata):
        real_init(launcher, source, metadata)
        launcher.source = source

    def launch(launcher, *args):
        _, launches = device.launch(lambda: real_launch(launcher, *args))
        if launches:
            _after_launch(launcher.source, grid=args[:3], stream=args[3], arguments=args[_FIRST_ARGUMENT:])

    def compile_and_launch(*args, **kwargs):
        with device.lock:
            return real_run(*args, **kwargs)

    CudaLauncher.__init__, CudaLauncher.__call__, JITFunction.run = remember_source, launch, compile_and_launch
    _mend_interpreter()


def _after_launch(source, grid, stream, arguments):
    tensors = device.tensors_in(arguments)
    device.tally(source.name, 1, tensors, stream)
    signature = source.signature.values()
    values = [
        _as_compiled(source, (place,), *pair) for place, pair in enumerate(zip(signature, arguments, strict=True))
    ]
    if device.thread.skips_values or device.backward_skips_values() or not all(map(device.holds_values, tensors)):
        return
    device.submit(functools.partial(_interpret, source.fn, grid, values), stream)


def _as_compiled(source, path, kind, value):
    """An argument as the compiled kernel sees it, so that one launched with arguments it was not made for fails."""
    if isinstance(kind, tuple):
        items = [
            _as_compiled(source, (*path, place), *pair) for place, pair in enumerate(zip(kind, value, strict=True))
        ]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if kind == "constexpr":
        constant = source.constants[path]
        is_specialised_one = type(constant) is int and not source.fn.params[path[0]].is_constexpr
        return interpreter._implicit_cvt(constant) if is_specialised_one else constant
    if isinstance(value, torch.Tensor):
        value = value.data_ptr()
    if ["tt.divisibility", 16] in source.attrs.get(path, []) and value % 16:
        raise RuntimeError(f"CUDA error: misaligned address, in argument {path} of {source.name}")
    if kind.startswith("*") and value and device.driver.simulated_owner(value) not in _reachable():
        raise RuntimeError(f"CUDA error: an illegal memory access, through argument {path} of {source.name}")
    dtype = tl.str_to_ty(kind, None)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def _reachable():
    return torch.cuda.current_device(), device.PINNED


def _interpret(kernel, grid, arguments):
    builder = interpreter.interpreter_builder
    with _interpreted_language(), np.errstate(all="ignore"):
        builder.set_grid_dim(*grid)
        for program in itertools.product(*map(range, grid)):
            builder.set_grid_idx(*program)
            kernel(*arguments)


@contextmanager
def _interpreted_language():
    """Until the block ends, `triton.language` computes with NumPy, and `@triton.jit` functions can be called."""
    with ExitStack() as undo:
        patches = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        undo.callback(patches.restore)
        patches.set_attr(JITFunction, "__call__", lambda kernel, *args, **kwargs: _python(kernel.fn)(*args, **kwargs))
        yield


@functools.cache
def _python(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


def _mend_interpreter():
    """Triton's interpreter does arithmetic on the bits of bf16 numbers, and crashes on a stray address."""
    builder = interpreter.interpreter_builder
    numpy_type, convert = interpreter._get_np_dtype, interpreter._convert_float
    load, store = builder.create_masked_load, builder.create_masked_store

    @functools.cache
    def scalar_type(dtype):
        return _NUMPY_TYPES.get(dtype) or numpy_type(dtype)

    def convert_float(values, source, target, rounding):
        if tl.bfloat16 in (source, target):
            return values.astype(scalar_type(target))
        return convert(values, source, target, rounding)

    def checked_load(pointers, mask, *rest, **options):
        _check_addresses(pointers, mask)
        return load(pointers, mask, *rest, **options)

    def checked_store(pointers, values, mask, *rest):
        _check_addresses(pointers, mask)
        return store(pointers, values, mask, *rest)

    interpreter._get_np_dtype = lambda dtype: (
        np.dtype(np.uint64) if dtype.scalar.is_ptr() else scalar_type(dtype.scalar)
    )
    interpreter._convert_float = convert_float
    builder.get_bf16 = lambda value: interpreter.TensorHandle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)
    builder.create_masked_load, builder.create_masked_store = checked_load, checked_store
    # It checks nothing unless Triton is in debug mode, and doubles the work.
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def _check_addresses(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        device.check_allocated(int(addresses.min()))
        device.check_allocated(int(addresses.max()))
