import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import tiny_model
from toy_data import scenes

from fastdetr import Predictor
from fastdetr.inference.inputs import Inputs

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("reference_values")]
IMAGES = [image for _, image, _ in scenes(12, 0)]  # of three sizes in turn


@pytest.fixture
def model():
    return tiny_model(image_size=64, max_size=107)


def boxes_by_query(results):
    """Half precision may swap two nearly equal scores."""
    return [result["boxes"].sort(0).values for result in results]


@pytest.mark.parametrize(("precision", "pixels"), [("fp32", 0.01), ("auto", 0.5)])
def test_replays_give_the_cpus_boxes(model, precision, pixels):
    predictor = Predictor(model, threshold=0, precision=precision, batch_size=1)
    expected = Predictor(model, threshold=0, device="cpu")(IMAGES[:9])
    torch.testing.assert_close(boxes_by_query(predictor(IMAGES[:9])), boxes_by_query(expected), atol=pixels, rtol=0)
    assert len(predictor.graphs) == 3


def test_it_runs_on_a_gpu_that_is_not_the_current_one(model, second_gpu):
    predictor = Predictor(model, threshold=0, device=second_gpu, batch_size=1)
    first, _, replayed = predictor([IMAGES[0]] * 3)
    assert len(predictor.graphs) == 1 and torch.equal(first["boxes"], replayed["boxes"])
    assert torch.cuda.current_device() == 0


def test_threads_that_share_a_predictor_get_their_own_results(model):
    def on_its_own_stream(image):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [predictor(image)[0]["boxes"] for _ in range(5)]

    images = IMAGES[::3]
    predictor = Predictor(model, threshold=0)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(images)) as threads:
            shared = list(threads.map(on_its_own_stream, images))
    finally:
        sys.setswitchinterval(interval)
    alone = [predictor(image)[0]["boxes"] for image in images]
    assert len(predictor.graphs) == 1 and not torch.equal(alone[0], alone[1])
    torch.testing.assert_close(shared, [[boxes] * 5 for boxes in alone], atol=0, rtol=0)


def test_a_deleted_predictor_frees_its_memory_at_once(model, no_garbage_collection):
    predictor = Predictor(model, batch_size=1)
    predictor([IMAGES[0]] * 3)
    pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
    own_pool = predictor.graphs._pool
    del predictor
    torch.cuda.empty_cache()
    assert own_pool in pools - {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}


def test_results_stay_the_same_once_the_graphs_are_gone(model):
    predictor = Predictor(model, threshold=0, precision="fp32", batch_size=1)
    stream = predictor.stream(Inputs([IMAGES[1]] * 3))
    _, before = next(stream)
    predictor.graphs.disable("a test asks for it")
    *_, (_, after) = stream
    torch.testing.assert_close(after, before, atol=1e-3, rtol=0)


def test_learned_positions_are_not_captured():
    assert Predictor(tiny_model(position_embedding="learned")).graphs is None


def test_masks_and_attention_maps_are_the_cpus():
    model = tiny_model(image_size=64, max_size=107, masks=True, hidden_dim=128, nheads=8)
    ours, expected = (
        Predictor(model, threshold=0, device=device, precision="fp32").attention(IMAGES[0], [(5, 5)])
        for device in ("cuda", "cpu")
    )
    assert (ours["masks"] != expected["masks"]).float().mean() < 1e-3
    for name in ("boxes", "decoder_attention", "encoder_attention"):
        torch.testing.assert_close(ours[name], expected[name], atol=1e-3, rtol=0)


def test_cocos_detr_finds_in_fp16_what_it_finds_on_a_cpu(coco_weights, test_data):
    photo = sorted((test_data / "data/coco/train2017").iterdir())[0]
    settings = {"threshold": 0.9, "batch_size": 1, "image_size": 224}
    (expected,) = Predictor("facebook/detr-resnet-50", device="cpu", **settings)(photo)
    predictor = Predictor("facebook/detr-resnet-50", **settings)
    *_, replayed = predictor([photo] * 3)
    assert len(predictor.graphs) == 1 and sorted(replayed["names"]) == sorted(expected["names"]) != []
    torch.testing.assert_close(boxes_by_query([replayed]), boxes_by_query([expected]), atol=2, rtol=0)
