import os
from pathlib import Path

import pytest
import simulated_gpu
import torch
from simulated_gpu.relay import Relay

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"])))
torch.backends.cudnn.allow_tf32 = False

from hypothesis import settings  # noqa: E402

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    if not GPU:
        config.pluginmanager.register(Relay(config))


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not simulated_gpu.ACTIVE:
        pytest.skip("it needs the simulated GPU's counts or settings")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unwritten_is_nan():
    """torch.empty gives NaN, so that output a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def test_data():
    if "FASTDETR_TEST_DATA" not in os.environ:
        pytest.skip("FASTDETR_TEST_DATA does not name the folder of public data and original outputs")
    return Path(os.environ["FASTDETR_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def coco_weights(test_data):
    from fastdetr.weights.tensors import locate

    try:
        return locate("facebook/detr-resnet-50")
    except OSError as error:
        pytest.skip(str(error))


@pytest.fixture
def fallbacks(monkeypatch):
    """Collects what is logged whenever a patched module runs its host's code."""
    said = []
    monkeypatch.setattr("fastdetr.integrations.machinery.replacement.warn_once", said.append)
    return said
