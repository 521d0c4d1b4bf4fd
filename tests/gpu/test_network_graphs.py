"""The families whose networks come from transformers, as CUDA graphs."""

import copy
import gc

import pytest
import torch
from helpers import random_targets
from networks import CASES, NAMES, SIZE, write_network
from toy_data import scenes

import fastdetr
from fastdetr.data.batching import collate
from fastdetr.training.objective import GraphedObjective, Objective

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("reference_values")]
IMAGES = [image for _, image, _ in scenes(7, 0)][::3]  # of one size


def best_scores(results):
    return [result["scores"][:5] for result in results]


@pytest.mark.parametrize("family", CASES)
def test_a_replay_gives_the_cpus_scores(family, tmp_path):
    model = fastdetr.from_pretrained(write_network(family, tmp_path))
    expected = fastdetr.Predictor(model, threshold=0, device="cpu")(IMAGES)
    predictor = fastdetr.Predictor(model, threshold=0, precision="fp32", batch_size=1)
    torch.testing.assert_close(best_scores(predictor(IMAGES)), best_scores(expected), atol=2e-3, rtol=0)
    assert len(predictor.graphs) == 1


def test_a_graph_outlives_transformers_caches(tmp_path):
    predictor = fastdetr.Predictor(write_network("rt_detr", tmp_path), threshold=0, batch_size=1)
    first, _ = predictor([IMAGES[0]] * 2)
    for width in range(1, 40):  # other models' sizes push this one's anchors and positions out
        for dtype in (torch.float16, torch.float32):
            model = predictor.model.network.model
            model.generate_anchors(((1, width),), device=predictor.device, dtype=dtype)
            model.encoder.aifi[0].position_embedding(width, 1, predictor.device, dtype)
    gc.collect()
    litter = [torch.full((128,), torch.nan, device="cuda") for _ in range(300)]
    (replayed,) = predictor(IMAGES[0])
    assert len(predictor.graphs) == 1 and litter
    torch.testing.assert_close(replayed["boxes"], first["boxes"])


@pytest.mark.parametrize(("family", "dtype"), [("rt_detr_v2", torch.bfloat16), ("d_fine", torch.float32)])
def test_graphed_steps_follow_the_eager_ones_without_a_wait(family, dtype, tmp_path, waits_raise):
    model = fastdetr.from_pretrained(write_network(family, tmp_path)).cuda().train()
    eager = Objective(model, torch.nn.Identity(), dtype)
    assert eager.can_be_captured(torch.device("cuda", 0))
    graphed = GraphedObjective(copy.deepcopy(eager))
    batches = []
    for counts in ([1, 2], [3, 0], [0, 0], [11, 5]):
        images = list(torch.randint(256, (2, 3, SIZE, SIZE), dtype=torch.uint8))
        batches.append(collate(images, random_targets(counts, len(NAMES), "cpu"), [], [], grid=32).to("cuda"))

    def step(objective, number):
        torch.manual_seed(number)
        batch = batches[number]
        loss, logged = objective(batch, torch.full((), float(max(1, sum(batch.counts))), device="cuda"))
        loss.backward()
        optimizer = torch.optim.SGD(objective.parameters(), 1e-5)
        optimizer.step()
        optimizer.zero_grad()
        return logged

    expected = [step(eager, number) for number in range(4)]
    actual = [step(graphed, number) for number in range(2)]
    with waits_raise():
        actual += [step(graphed, number) for number in range(2, 4)]
    assert len(graphed.graphs) == 1
    tolerance = dict(atol=1e-4, rtol=1e-3) if dtype == torch.float32 else dict(atol=1e-2, rtol=5e-2)
    torch.testing.assert_close(actual, expected, **tolerance)
    torch.testing.assert_close(graphed.eager.state_dict(), eager.state_dict(), **tolerance)
