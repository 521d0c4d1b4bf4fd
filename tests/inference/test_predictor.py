import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from helpers import DEVICE, tiny_model
from PIL import Image
from toy_data import scenes

import fastdetr
from fastdetr import Predictor
from fastdetr.inference.inputs import Inputs

IMAGES = [image for _, image, _ in scenes(5, 0)]
SMALL = dict(image_size=64, max_size=107)
MASKS = dict(masks=True, hidden_dim=128, nheads=8)
HALF_TOLERANCE = 0.01


def shapes(results):
    return [{name: values for name, values in result.items() if name != "names"} for result in results]


def test_every_kind_of_input_and_batch_size_gives_the_models_answer(tmp_path):
    model = tiny_model(**SMALL, class_ids=[7, 9, 11], class_names=["a", "b", "c"]).eval()
    predictor = Predictor(model, threshold=0, precision="fp32")
    expected = predictor(IMAGES)
    IMAGES[0].save(tmp_path / "a.png")
    array = np.asarray(IMAGES[0])
    for given in (tmp_path / "a.png", str(tmp_path / "a.png"), array, torch.tensor(array).permute(2, 0, 1)[None]):
        torch.testing.assert_close(shapes(predictor(given)), shapes(expected[:1]), atol=1e-2, rtol=0)
    torch.testing.assert_close(
        shapes(Predictor(model, threshold=0, precision="fp32", batch_size=3)(IMAGES)),
        shapes(expected),
        atol=1e-2,
        rtol=0,
    )

    normalised = (torch.tensor(array) / 255 - torch.tensor(model.config.mean)) / torch.tensor(model.config.std)
    (plain,) = fastdetr.PostProcess()(model([normalised.permute(2, 0, 1)]), torch.tensor([[64, 96]]))
    order = plain["scores"].argsort(descending=True)
    torch.testing.assert_close(expected[0]["boxes"], plain["boxes"][order], atol=1e-2, rtol=0)
    assert expected[0]["labels"].tolist() == (7 + 2 * plain["labels"][order]).tolist()
    assert expected[0]["names"] == ["abc"[label] for label in plain["labels"][order]] and predictor([]) == []


def test_it_owns_its_copy_of_the_weights():
    model = tiny_model(**SMALL)
    predictor = Predictor(model, threshold=0)
    before = predictor(IMAGES[0])
    model.load_state_dict(tiny_model().state_dict())
    torch.testing.assert_close(shapes(predictor(IMAGES[0])), shapes(before))
    assert model.training and model.class_embed.weight.requires_grad


@pytest.mark.parametrize("settings", [{}, MASKS, dict(architecture="letr_fine")], ids=str)
def test_half_precision_stays_close(settings):
    def by_query(model, precision):
        ((_, result),) = Predictor(model, threshold=0, precision=precision).stream(Inputs(IMAGES[0]))
        columns = torch.cat([result["scores"][:, None], result[model.key] / 96], 1)
        return columns[result["queries"].argsort()]

    model = tiny_model(**SMALL, **settings)
    exact = by_query(model, "fp32")
    assert 0 < (by_query(model, "bf16") - exact).abs().max() < HALF_TOLERANCE
    for _ in range(2):
        assert (by_query(tiny_model(**SMALL, **settings), "fp32") - exact).abs().max() > 4 * HALF_TOLERANCE


def test_a_model_that_sees_padding_gets_none_from_its_batch():
    model = tiny_model(**SMALL, isolate_padding=False)
    alone, together = (Predictor(model, threshold=0, precision="fp32", batch_size=size)(IMAGES) for size in (1, 4))
    torch.testing.assert_close(shapes(together), shapes(alone), atol=1e-2, rtol=0)


def test_a_float_image_and_nan_weights_are_explained():
    model = tiny_model(**SMALL)
    with pytest.raises(ValueError, match="uint8"):
        Predictor(model)(torch.rand(3, 8, 8))
    model.class_embed.bias.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        Predictor(model)(IMAGES[0])


def test_attention_maps_are_rows_of_the_full_matrices():
    model, full = tiny_model(**SMALL).eval(), {}
    result = Predictor(model, threshold=0, precision="fp32").attention(IMAGES[0], points=[(70, 40)])
    for name, module in (
        ("encoder", model.transformer.encoder.layers[-1].self_attn),
        ("decoder", model.transformer.decoder.layers[-1].multihead_attn),
    ):
        module.register_forward_hook(lambda _, __, out, name=name: full.update({name: out[1][0].view(-1, 2, 3)}))
    order = Predictor(model, threshold=0, precision="fp32", cuda_graphs=False)
    ((_, raw),) = order.stream(Inputs(IMAGES[0]))
    torch.testing.assert_close(result["decoder_attention"], full["decoder"][raw["queries"].to(DEVICE)].cpu())
    torch.testing.assert_close(result["encoder_attention"], full["encoder"][[5]].cpu())
    assert not result["encoder_attention"].is_inference()


def test_attention_maps_are_not_those_of_another_threads_image():
    predictor = Predictor(tiny_model(**SMALL), threshold=0)
    expected = predictor.attention(IMAGES[0], [(5, 5)])

    def let_another_thread_in(*_):
        hook.remove()
        with ThreadPoolExecutor(1) as thread:
            thread.submit(predictor, IMAGES[3]).result()

    hook = predictor.model.class_embed.register_forward_hook(let_another_thread_in)
    torch.testing.assert_close(*(shapes([each]) for each in (predictor.attention(IMAGES[0], [(5, 5)]), expected)))


def test_masks_of_kept_queries_equal_those_of_the_full_postprocessing():
    model = tiny_model(**SMALL, **MASKS).eval()
    model.mask_head.out_lay.bias.data.fill_(0.1)
    (result,) = Predictor(model, threshold=0, device="cpu")(IMAGES[0])
    normalised = (torch.tensor(np.asarray(IMAGES[0])) / 255 - torch.tensor(model.config.mean)) / torch.tensor(
        model.config.std
    )
    outputs, sizes = model([normalised.permute(2, 0, 1), torch.zeros(3, 90, 120)]), torch.tensor([[64, 96], [90, 120]])
    expected = fastdetr.PostProcessSegm()(fastdetr.PostProcess()(outputs, sizes), outputs, sizes, sizes)[0]
    assert (result["masks"] != expected["masks"][expected["scores"].argsort(descending=True), 0]).float().mean() < 1e-3


def test_panoptic_output_crops_padding_and_keeps_stuff_merged_after_dropping_a_speck():
    logits = torch.full((2, 5, 3), -9.0)
    logits[:, range(5), [0, 1, 1, 0, 2]] = 9  # a thing, stuff twice, a speck of a thing, and nothing
    masks = torch.zeros(2, 5, 16, 16)
    masks[:, 0, :, :2], masks[:, 1, :, 2:5], masks[:, 2, :, 5:], masks[:, 3, 0, 7], masks[:, 4] = 5, 5, 5, 9, 99
    outputs = {"pred_logits": logits, "pred_masks": masks}
    result = fastdetr.PostProcessPanoptic({0: True, 1: False})(outputs, [(8, 8), (16, 16)])[0]
    assert result["segments_info"] == [
        {"id": 1, "isthing": True, "category_id": 0, "area": 16},
        {"id": 2, "isthing": False, "category_id": 1, "area": 48},
    ]
    assert np.asarray(Image.open(io.BytesIO(result["png_string"])))[..., 0].tolist() == [[1, 1, 2, 2, 2, 2, 2, 2]] * 8


def test_the_mask_loss_ignores_padding_and_needs_only_matched_queries():
    from fastdetr.config import LossConfig

    model = tiny_model(**MASKS).eval()
    criterion, images = model.build_criterion(LossConfig()), [torch.randn(3, 40, 50), torch.randn(3, 90, 70)]
    targets = [
        {"labels": torch.tensor([1]), "boxes": torch.rand(1, 4), "masks": torch.rand(1, *i.shape[1:]) > 0.5}
        for i in images
    ]
    alone = [criterion(model([image]), [target]) for image, target in zip(images, targets, strict=True)]
    for lazy in (False, True):
        together = criterion(model(images, lazy_masks=lazy), targets)
        for name in ("loss_mask", "loss_dice"):
            torch.testing.assert_close(together[name], (alone[0][name] + alone[1][name]) / 2)
    empty = [{name: values[:0] for name, values in targets[0].items()}]
    criterion.total(criterion(model(images[:1], lazy_masks=True), empty)).backward()
    assert all(parameter.grad is not None for parameter in model.mask_head.parameters())
