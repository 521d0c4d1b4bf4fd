"""runtime/graphs.py, on small functions."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastdetr.runtime import constants
from fastdetr.runtime import graphs as module
from fastdetr.runtime.graphs import Graphs, with_memory_of_graphs

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)
MIB = 1 << 20


def ones(size):
    return torch.ones(size, device=GPU)


def noisy(x):
    return [x + torch.rand_like(x)]


def uses_a_mib_an_element(x):
    return [x + x.new_empty(len(x) * MIB, dtype=torch.uint8)[: len(x)].fill_(1)]


def test_results_stay_right_in_any_order_and_the_number_of_graphs_is_bounded():
    graphs, sizes = Graphs(GPU), [*range(1, 70)] * 4
    results = [graphs.run(lambda x: [(x + 1) * 2], ones(size) * call)[0] for call, size in enumerate(sizes)]
    assert [result.tolist() for result in results] == [[2 * call + 2] * size for call, size in enumerate(sizes)]
    assert len(graphs) == 64


def test_a_thread_that_has_never_multiplied_matrices_can_capture():
    graphs = Graphs(GPU)
    for _ in range(3):
        with ThreadPoolExecutor(1) as thread:
            (product,) = thread.submit(graphs.run, lambda x: [x @ x], ones((8, 8))).result()
    assert len(graphs) == 1 and product[0, 0] == 8


def test_graphs_from_inference_mode_do_not_stop_later_captures():
    inferring, training = Graphs(GPU), Graphs(GPU)
    for _ in range(3):
        torch.inference_mode()(inferring.run)(noisy, ones(4))
    for _ in range(3):
        training.run(noisy, ones(4))
    assert len(inferring) == len(training) == 1


def test_a_graph_outlives_any_number_of_others(no_garbage_collection):
    def square(x):
        return [x @ x]

    torch._C._cuda_clearCublasWorkspaces()  # or those of earlier tests would be freed along the way
    kept = Graphs(GPU)
    for _ in range(2):
        kept.run(square, ones((8, 8)))
    held = torch.cuda.memory_allocated()
    for _ in range(33):
        other = Graphs(GPU)
        for _ in range(2):
            other.run(square, ones((8, 8)))
        del other
        assert torch.cuda.memory_allocated() >= held  # the first graph's cuBLAS workspace is among it


def test_a_graph_keeps_its_constants_whether_or_not_they_were_cached(monkeypatch):
    monkeypatch.setattr(constants, "_kept", {})
    monkeypatch.setattr(constants, "_MOST_KEPT", 1)
    constants.constant((1.0, 2.0), GPU)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total = constants.constant((1.0, 2.0), GPU) + constants.constant((10.0, 20.0), GPU)
    for value in (5.0, 6.0):  # these empty the cache, and would take the first one's memory
        constants.constant((value, value), GPU)
    graph.replay()
    assert total.tolist() == [11, 22]


def waits(x):
    scratch = x.new_empty(10 * MIB)
    return [x * x.sum().item() + 0 * scratch[:2].uniform_()]


def raises_in_a_capture(x):
    scratch = x.new_empty(10 * MIB)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("this cannot be captured")
    return [x * x.sum() + 0 * scratch[:2].uniform_()]


@pytest.mark.parametrize(("function", "cause"), [(waits, "not permitted"), (raises_in_a_capture, "cannot be captured")])
def test_a_failed_capture_names_its_cause_and_harms_nothing(function, cause, caplog):
    def seeded_draws():
        torch.manual_seed(1)
        return torch.cat([other.run(noisy, ones(4))[0], torch.rand(4, device=GPU)])

    other = Graphs(GPU)
    expected = seeded_draws()
    seeded_draws()  # this one captures
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()

    failing = Graphs(GPU)
    assert [failing.run(function, ones(2) * n)[0][0].item() for n in (1, 2, 3, 4)] == [2, 8, 18, 32]
    assert caplog.text.count("without CUDA graphs") == 1 and cause in caplog.text

    assert torch.rand(4, device=GPU).isfinite().all()
    assert len(other) == 1 and torch.equal(seeded_draws(), expected)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved + 10 * MIB
    for _ in range(3):
        other.run(noisy, ones(5))
    assert len(other) == 2


def test_garbage_that_holds_a_graph_does_not_spoil_a_capture():
    def allocates_objects(x):
        if torch.cuda.is_current_stream_capturing():
            cycle = [garbage.pop()]
            cycle.append(cycle)
            del cycle
            [[] for _ in range(10 * gc.get_threshold()[0])]
        return noisy(x)

    garbage, graphs = [Graphs(GPU)], Graphs(GPU)
    for _ in range(2):
        garbage[0].run(noisy, ones(4))
    for _ in range(2):
        graphs.run(allocates_objects, ones(4))
    assert len(graphs) == 1 and gc.isenabled()


def test_a_shape_that_needs_over_half_of_the_memory_stays_eager(limit_memory, monkeypatch):
    monkeypatch.setattr(module, "SPARE_BYTES", 10 * MIB)
    limit_memory(200 * MIB)
    graphs = Graphs(GPU)
    for size in [20, 20, 120, 120, 120, 130, 20]:
        assert graphs.run(uses_a_mib_an_element, ones(size))[0].sum() == 2 * size
    assert len(graphs) == 1 and graphs.enabled


def test_graphs_give_their_memory_to_a_call_that_needs_it(limit_memory, monkeypatch, caplog):
    monkeypatch.setattr(module, "SPARE_BYTES", 10 * MIB)
    limit_memory(200 * MIB)
    graphs = Graphs(GPU)
    for _ in range(2):
        graphs.run(uses_a_mib_an_element, ones(70))
    with pytest.raises(torch.OutOfMemoryError):
        uses_a_mib_an_element(ones(170))
    assert with_memory_of_graphs(lambda: uses_a_mib_an_element(ones(170)), GPU)[0].sum() == 340
    assert not graphs.enabled and "needs their memory" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        with_memory_of_graphs(lambda: uses_a_mib_an_element(ones(250)), GPU)
