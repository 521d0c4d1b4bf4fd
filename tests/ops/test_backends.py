import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DEVICE

import fastdetr
from fastdetr import ops
from fastdetr.runtime.backends import current_backend


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_fused_raises_where_auto_falls_back():
    wide = torch.randn(1, 1, 3, 136, device=DEVICE).half()
    with fastdetr.backend("fused"), pytest.raises(RuntimeError, match="at most 128"):
        ops.attention(wide, wide, wide)
    assert ops.attention(wide, wide, wide).shape == wide.shape


def test_blocks_that_overlap_in_two_threads_restore_the_backend():
    first, second = fastdetr.backend("reference"), fastdetr.backend("fused")
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert current_backend() == "fused"
        other_thread.submit(second.__exit__, None, None, None).result()
    assert current_backend() == "auto"


def test_an_unknown_backend_is_named():
    with pytest.raises(ValueError, match="auto, fused, reference"), fastdetr.backend("fast"):
        pass


def test_everything_works_without_triton_and_the_extension():
    done = python("""
import sys, torch
sys.modules["triton"] = sys.modules["fastdetr._native"] = None
import fastdetr
model = fastdetr.models.build(fastdetr.ModelConfig(backbone="resnet18", enc_layers=1, dec_layers=1))
targets = [dict(labels=torch.tensor([1]), boxes=torch.rand(1, 4))]
print(fastdetr.HungarianMatcher()(model(torch.zeros(1, 3, 32, 32)), targets)[0][1])
assert not {"hotcoco", "tyro", "transformers", "matplotlib", "fastdetr.cli"} & set(sys.modules)
""")
    assert done.stdout == "tensor([0])\n", done.stderr
    assert "the C++ extension is not built" in done.stderr


def test_the_environment_sets_the_backend():
    code = "import torch, fastdetr; fastdetr.ops.attention(*torch.zeros(3, 1, 1, 2, 16))"
    assert "Triton needs a GPU" in python(code, FASTDETR_BACKEND="fused", TRITON_INTERPRET="0").stderr
