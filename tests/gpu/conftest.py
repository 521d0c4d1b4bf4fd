import contextlib
import gc

import pytest
import simulated_gpu
import torch


@pytest.fixture
def reference_values():
    """On the simulated GPU, whole models launch their kernels but take the references' values, which is quicker."""
    with simulated_gpu.interpreting(0):
        yield


@pytest.fixture
def no_garbage_collection():
    """Only what is in no reference cycle is freed."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def limit_memory():
    """Gives a function after which the allocator may take only so many more bytes."""

    def limit(more_bytes):
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more_bytes) / total)

    gc.collect()
    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def waits_raise():
    """Gives a block in which any wait for the device raises."""

    @contextlib.contextmanager
    def block():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return block


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    return torch.device("cuda", 1)
