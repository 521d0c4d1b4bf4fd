"""Our deformable attention op beneath a host's own module, in place of the host's sampling function.

Hosts reach that function in three ways: by a global name, through an attribute, or through a child module.
"""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdetr import ops
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.rebinding import OverOurLeaf, Rebound
from fastdetr.integrations.machinery.replacement import Replacement, Replacer, say_fallback
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in, trial_copy
from fastdetr.nn.level_shapes import level_shapes
from fastdetr.ops.deformable_attention import Sampling, Shapes
from fastdetr.runtime.backends import current_backend

SAMPLINGS: dict[str, Sampling] = {"default": "bilinear", "discrete": "discrete"}
_CORE = "ms_deformable_attn_core"
_OVER_OUR_OP = "its own code runs, over our deformable attention op"
Function = Callable[..., Tensor]


# Each of these takes the host's function, and then that function's arguments, under the host's names.


def _plain(
    theirs: Function,
    value: Tensor,
    value_spatial_shapes: Tensor | Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    return ops.deformable_attention(value, level_shapes(value_spatial_shapes), sampling_locations, attention_weights)


def _of_extension(
    theirs: Function, value: Tensor, shapes: Tensor, starts: Tensor, locations: Tensor, weights: Tensor, step: int
) -> Tensor:
    return ops.deformable_attention(value, level_shapes(shapes, starts), locations, weights)


def _with_counts(
    theirs: Function,
    value: Tensor,
    value_spatial_shapes: Tensor | Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    if method not in SAMPLINGS:
        raise ValueError(f"method must be one of {', '.join(SAMPLINGS)}, got {method!r}")
    return ops.deformable_attention(
        value,
        level_shapes(value_spatial_shapes),
        sampling_locations,
        attention_weights,
        points_per_level=num_points_list,
        sampling=SAMPLINGS[method],
    )


def _of_real_time_repositories(
    theirs: Function,
    value: Tensor | Sequence[Tensor],
    value_spatial_shapes: Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
    **layout: str,
) -> Tensor:
    """D-FINE and DEIM give the value as one [B, M, D, H * W] view for each level."""
    others = value_spatial_shapes, sampling_locations, attention_weights, num_points_list, method
    if method == "discrete" and any([height != width for height, width in value_spatial_shapes]):
        say_fallback("MSDeformableAttention", "its discrete sampling clamps x to the height, and a map is not square")
        return theirs(value, *others, **layout)
    if not isinstance(value, Tensor):
        value = torch.cat([level.permute(0, 3, 1, 2) for level in value], dim=1)
    return _with_counts(theirs, value, *others)


def _of_rfdetr(
    theirs: Function,
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: Shapes | None = None,
    **sampler: Function,
) -> Tensor:
    """The value is [B, M, D, S]. Export gives the function a `grid_sample` of its own."""
    if not _has_default_grid_sample(theirs, sampler.get("grid_sample")):
        say_fallback("MSDeformAttn", "its grid_sample has been replaced")
        given = value, value_spatial_shapes, sampling_locations, attention_weights, value_spatial_shapes_hw
        return theirs(*given, **sampler)
    shapes = value_spatial_shapes_hw or level_shapes(value_spatial_shapes)
    locations = sampling_locations.flatten(3, -2)
    return ops.deformable_attention(value.permute(0, 3, 1, 2), shapes, locations, attention_weights)


def _has_default_grid_sample(function: Any, grid_sample: Function | None) -> bool:
    """Whether rfdetr's sampling function would use its own `grid_sample`, which is its last argument's default."""
    return grid_sample is None or grid_sample is function.__defaults__[-1]


def _example() -> tuple[Tensor, Shapes, Tensor, Tensor]:
    """The value, shapes, locations and weights for a trial, with some points off the map."""
    shapes = [(5, 7), (3, 4)]
    pixels = sum(height * width for height, width in shapes)
    locations = 1.4 * torch.rand(2, 9, 2, len(shapes), 3, 2) - 0.2
    return torch.randn(2, pixels, 2, 8), shapes, locations, torch.rand(locations.shape[:-1])


def _examples_with_counts() -> list[tuple]:
    value, shapes, locations, weights = _example()
    return [(value, shapes, locations.flatten(3, 4), weights.flatten(3, 4), [2, 4], method) for method in SAMPLINGS]


class _Sampler(NamedTuple):
    """A calling convention. With `examples` of its arguments, a new release of a package can be tried."""

    known: KnownCode
    ours: Function
    examples: Callable[[], list[tuple]] | None = None


_WITH_COUNTS = _Sampler(KnownCode("deformable/function with counts"), _with_counts, _examples_with_counts)
_SAMPLERS = [
    _Sampler(KnownCode("deformable/function"), _plain, lambda: [_example()]),
    _WITH_COUNTS,
    _Sampler(KnownCode("deformable/function of real-time repositories"), _of_real_time_repositories),
    _Sampler(KnownCode("deformable/function of rfdetr"), _of_rfdetr),
    _Sampler(KnownCode("deformable/autograd function", entries=("forward", "backward")), _of_extension),
]


@functools.cache
def _sampler_number(theirs: Any) -> int | None:
    """The convention of which this function, or autograd function, is a known version."""
    for number, sampler in enumerate(_SAMPLERS):
        try:
            sampler.known.require(theirs, functools.partial(_try_out, sampler, theirs) if sampler.examples else None)
        except CannotPatch:
            continue
        return number
    return None


def _try_out(sampler: Any, theirs: Function) -> None:
    with trial_copy(nn.Identity()):
        for arguments in sampler.examples():
            torch.testing.assert_close(sampler.ours(theirs, *arguments), theirs(*arguments), atol=1e-4, rtol=1e-4)


@torch.compiler.assume_constant_result
def _known_sampler(theirs: Any) -> int | None:
    """The place in `_SAMPLERS` of a host's sampling function, or None if it is edited or something else."""
    is_autograd_function = isinstance(theirs, type) and issubclass(theirs, torch.autograd.Function)
    if not (isinstance(theirs, FunctionType) or is_autograd_function):
        return None
    number = _sampler_number(theirs)
    return None if number is None or _SAMPLERS[number].known.later_edit(theirs) else number


def has_transformers_core(module: nn.Module) -> bool:
    """Whether the module's `ms_deformable_attn_core` is the function that transformers puts there."""
    number = _known_sampler(module.__dict__.get(_CORE))
    return number is not None and _SAMPLERS[number] is _WITH_COUNTS


def _sample(theirs: Any, *arguments: Any, **options: Any) -> Tensor:
    """Calls our equivalent of a function or autograd function, unless that has been edited in the meantime."""
    number = _known_sampler(theirs)
    if number is None:
        return getattr(theirs, "apply", theirs)(*arguments, **options)
    return _SAMPLERS[number].ours(theirs, *arguments, **options)


def _in_place_of(theirs: Any) -> Any:
    """Something to call as the host calls `theirs`; or `theirs` itself, if that is not known."""
    if isinstance(theirs, functools.partial) and _known_sampler(theirs.func) is not None:
        return functools.partial(_sample, theirs.func, *theirs.args, **theirs.keywords)
    if _known_sampler(theirs) is None:
        return theirs
    ours = functools.partial(_sample, theirs)
    return SimpleNamespace(apply=ours) if isinstance(theirs, type) else ours


class OverOurSampling(OverOurLeaf):
    """Runs the host's `forward` with our op in place of a sampling function that it names."""

    rebound = Rebound(lambda name, value: _in_place_of(value) if "deform" in name.lower() else value)


class OverOurCore:
    """For the RT-DETR and D-FINE family, which keep their sampling function in an attribute."""

    @property
    def ms_deformable_attn_core(self) -> Any:
        """Our op while the host's function is a known one. The module itself keeps holding the host's."""
        if _CORE not in self.__dict__:
            raise AttributeError(_CORE)
        theirs = self.__dict__[_CORE]
        return theirs if current_backend() == "reference" else _in_place_of(theirs)

    @ms_deformable_attn_core.setter
    def ms_deformable_attn_core(self, function: Function) -> None:
        self.__dict__[_CORE] = function


def replace_sampling_function(module: nn.Module) -> str | None:
    """For any module that calls a known sampling function."""
    core = vars(module).get(_CORE)
    if _in_place_of(core) is not core:
        mix_in(module, OverOurCore)
    elif OverOurSampling.rebound.changes(type(module)):
        mix_in(module, OverOurSampling)
    elif isinstance(getattr(module, "attn", None), SamplingChild):
        return _OVER_OUR_OP
    elif hasattr(module, "sampling_offsets"):
        raise CannotPatch("its sampling function is edited, or of a version that fastdetr does not know")
    else:
        return None
    return _OVER_OUR_OP


class SamplingChild(Replacement):
    """The module without parameters that most of transformers' models sample with."""

    known = KnownCode("deformable/transformers child")

    def fused_forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Shapes,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Tensor:
        """Returns [B, Q, M * D]."""
        shapes = level_shapes(value_spatial_shapes_list)
        return ops.deformable_attention(value, shapes, sampling_locations, attention_weights)


def replace_sampling_child(module: nn.Module) -> str | None:
    """mmcv and GroundingDINO give the same name to a whole attention module."""
    if type(module).__name__ != "MultiScaleDeformableAttention" or hasattr(module, "sampling_offsets"):
        return None

    def trial() -> None:
        with trial_copy(module) as probe:
            value, shapes, locations, weights = _example()
            arguments = value, torch.tensor(shapes), shapes, None, locations, weights, 64
            expected = probe(*arguments)
            mix_in(probe, SamplingChild)
            torch.testing.assert_close(probe.fused_forward(*arguments), expected, atol=1e-4, rtol=1e-4)

    SamplingChild.known.require(module, trial)
    mix_in(module, SamplingChild)
    return "our deformable attention op"


REPLACERS: list[Replacer] = [
    Replacer("attention", replace_sampling_child),
    Replacer("attention", replace_sampling_function),
]
