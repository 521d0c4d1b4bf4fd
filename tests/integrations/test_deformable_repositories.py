"""`patch` on other people's deformable attention. FASTDETR_TEST_REPOSITORIES names a folder of their clones."""

import contextlib
import copy
import importlib
import os
import pickle
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

import pytest
import torch
from helpers import DEVICE

import fastdetr

pytestmark = pytest.mark.filterwarnings("ignore")
NOT_NEEDED = ("detectron2", "fvcore", "loguru", "mmcv._ext", "requests", "util")


class Frameworks:
    """Gives a mock for each framework that a repository imports and that its attention does not use."""

    def find_spec(self, name, path, target=None):
        if f"{name}.".startswith(tuple(f"{framework}." for framework in NOT_NEEDED)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock()

    def exec_module(self, module):
        pass


@contextlib.contextmanager
def imported(folder, name, skipped_packages):
    """Imports a module from a clone, without the `__init__` of its first few packages, and forgets it afterwards."""
    root = Path(os.environ.get("FASTDETR_TEST_REPOSITORIES", "unset")) / folder
    if not root.is_dir():
        pytest.skip(f"FASTDETR_TEST_REPOSITORIES does not name a folder that holds {folder}")
    parts = name.split(".")
    loaded_before = set(sys.modules)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        patch.setattr(sys, "meta_path", [Frameworks(), *sys.meta_path])
        for depth in range(1, skipped_packages + 1):
            package = ModuleType(".".join(parts[:depth]))
            package.__path__ = [str(root.joinpath(*parts[:depth]))]
            sys.modules[package.__name__] = package
        fastdetr.provide_deformable_attention()
        try:
            yield importlib.import_module(name)
        finally:
            leftovers = parts[0], "MultiScaleDeformableAttention", "groundingdino", *NOT_NEEDED
            for loaded in set(sys.modules) - loaded_before:
                if loaded.partition(".")[0] in leftovers:
                    del sys.modules[loaded]


ENCODERS = {
    "Deformable-DETR": ("models.deformable_transformer", 1, "DeformableTransformerEncoderLayer"),
    "DINO": ("models.dino.deformable_transformer", 2, "DeformableTransformerEncoderLayer"),
    "Mask2Former": ("mask2former.modeling.pixel_decoder.msdeformattn", 3, "MSDeformAttnTransformerEncoderLayer"),
    "MaskDINO": ("maskdino.modeling.pixel_decoder.maskdino_encoder", 3, "MSDeformAttnTransformerEncoderLayer"),
    "GroundingDINO": ("groundingdino.models.GroundingDINO.transformer", 3, "DeformableTransformerEncoderLayer"),
}
DECODERS = {
    "RT-DETR": ("RT-DETR/rtdetr_pytorch", "src.zoo.rtdetr.rtdetr_decoder", 3),
    "RT-DETRv2": ("RT-DETR/rtdetrv2_pytorch", "src.zoo.rtdetr.rtdetrv2_decoder", 3),
    "D-FINE": ("D-FINE", "src.zoo.dfine.dfine_decoder", 3),
    "DEIM": ("DEIM", "engine.deim.dfine_decoder", 2),
    "DEIM's RT-DETRv2": ("DEIM", "engine.deim.rtdetrv2_decoder", 2),
}
PACKAGES = {
    "rfdetr": ("rfdetr", "rfdetr.models.ops.modules.ms_deform_attn", 2),
    "ultralytics": ("ultralytics", "ultralytics.nn.modules.transformer", 0),
    "mmcv": ("mmcv", "mmcv.ops.multi_scale_deform_attn", 2),
}
SHAPES = [(6, 9), (3, 5)]


def tensors(shapes=SHAPES, queries=7):
    pixels = sum(height * width for height, width in shapes)
    query = torch.randn(2, queries or pixels, 32, device=DEVICE)
    levels = torch.randn(2, pixels, 32, device=DEVICE)
    return query, levels, torch.rand(2, pixels, device=DEVICE) < 0.2


def shapes_and_starts():
    return torch.tensor(SHAPES, device=DEVICE), torch.tensor([0, 54], device=DEVICE)


def results(module, call, leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    output = call(module, *leaves)
    return output, torch.autograd.grad(output.sin().sum(), [*leaves, *parameters], allow_unused=True)


def assert_patch_agrees(module, call, leaves, *, ours=True):
    """With `ours`, the patched module must do without grid_sample. Returns the report."""
    for parameter in module.to(DEVICE).parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    with fastdetr.backend("reference"):
        expected = results(module, call, leaves)
    patched = pickle.loads(pickle.dumps(fastdetr.patch(copy.deepcopy(module))))
    with pytest.MonkeyPatch.context() as patch:
        if ours:
            patch.setattr(torch, "grid_sampler", None)
        torch.testing.assert_close(results(patched, call, leaves), expected, atol=2e-4, rtol=1e-4)
    return "\n".join(patched.patch_report)


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("folder", ENCODERS)
def test_encoder_layers(folder, edited, fallbacks):
    name, skipped, layer_class = ENCODERS[folder]
    with imported(folder, name, skipped) as host:
        layer = getattr(host, layer_class)(32, 48, 0.0, "relu", 2, 2, 3)
        if edited:
            type(layer.self_attn).forward = torch.autocast("cpu", enabled=False)(type(layer.self_attn).forward)
        positions, levels, padding = tensors(queries=None)
        leaves = levels, positions, torch.rand(2, 69, 2, 2, device=DEVICE)
        report = assert_patch_agrees(layer, lambda layer, *x: layer(*x, *shapes_and_starts(), padding), leaves)
    assert "fused dropout" in report
    assert ("over our deformable attention op" if edited else "fused deformable attention") in report
    assert not fallbacks


def test_the_provided_extension_agrees_with_the_repositorys_own_formula():
    with imported("Deformable-DETR", "models.ops.functions.ms_deform_attn_func", 1) as host:
        leaves = torch.randn(2, 69, 2, 16), torch.rand(2, 7, 2, 2, 3, 2), torch.rand(2, 7, 2, 2, 3)
        leaves = [leaf.to(DEVICE) for leaf in leaves]
        shapes, starts = shapes_and_starts()
        nothing = torch.nn.Identity()
        ours = results(nothing, lambda _, v, *x: host.MSDeformAttnFunction.apply(v, shapes, starts, *x, 64), leaves)
        theirs = results(nothing, lambda _, v, *x: host.ms_deform_attn_core_pytorch(v, SHAPES, *x), leaves)
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "shapes"), [("default", SHAPES), ("discrete", [(6, 6), (3, 3)]), ("discrete", SHAPES)]
)
@pytest.mark.parametrize("case", DECODERS)
def test_real_time_decoders(case, method, shapes):
    settings = {"num_points": 3} if case == "RT-DETR" else {"num_points": [4, 2], "method": method}
    if case == "DEIM's RT-DETRv2":
        settings["value_shape"] = "reshape"

    def call(module, query, boxes, value):
        if not hasattr(module, "value_proj"):
            value = value.unflatten(2, (2, 16)).permute(0, 2, 3, 1).split([h * w for h, w in shapes], dim=-1)
        return module(query, boxes, value, shapes)

    with imported(*DECODERS[case]) as host:
        query, levels, _ = tensors(shapes)
        leaves = query, torch.rand(2, 7, 1, 4, device=DEVICE), levels
        report = assert_patch_agrees(host.MSDeformableAttention(32, 2, 2, **settings), call, leaves)
    assert report.endswith("over our deformable attention op")


@pytest.mark.parametrize("export", [False, True])
def test_rfdetr(export):
    query, levels, padding = tensors()
    with imported(*PACKAGES["rfdetr"]) as host:
        module = host.MSDeformAttn(32, 2, 2, 3)
        module._export = export
        leaves = query, torch.rand(2, 7, 1, 4, device=DEVICE), levels
        report = assert_patch_agrees(module, lambda m, *x: m(*x, *shapes_and_starts(), padding, SHAPES), leaves)
        assert "fused deformable attention" in report
        module.grid_sample = nearest
        assert_patch_agrees(module, lambda m, *x: m(*x, *shapes_and_starts(), padding, SHAPES), leaves, ours=False)


def nearest(*arguments, **options):
    return torch.nn.functional.grid_sample(*arguments, mode="nearest", **options)


def test_ultralytics():
    query, levels, padding = tensors()
    with imported(*PACKAGES["ultralytics"]) as host:
        leaves = query, torch.rand(2, 7, 1, 4, device=DEVICE), levels
        report = assert_patch_agrees(host.MSDeformAttn(32, 2, 2, 3), lambda m, *x: m(*x, SHAPES, padding), leaves)
    assert report.endswith("over our deformable attention op")


@pytest.mark.skipif(DEVICE.type == "cuda", reason="mmcv's own code would need its extension")
def test_mmcv():
    _, levels, padding = tensors()
    shapes, starts = shapes_and_starts()

    def call(module, query, positions, identity, value, references, name="identity"):
        given = {"reference_points": references, "spatial_shapes": shapes, "level_start_index": starts, name: identity}
        return module(query, None, value, query_pos=positions, key_padding_mask=padding, **given)

    with imported(*PACKAGES["mmcv"]) as host:
        leaves = *torch.randn(3, 7, 2, 32), levels.transpose(0, 1), torch.rand(2, 7, 2, 2)
        module = host.MultiScaleDeformableAttention(32, 2, 2, 3, dropout=0.0)
        assert "fused deformable attention" in assert_patch_agrees(module, call, leaves)
        assert_patch_agrees(module, lambda *arguments: call(*arguments, name="residual"), leaves)
