"""Microsoft's trained Table Transformer in our own DETR, against transformers."""

import pytest
import torch
import transformers
from torchvision.ops import box_iou

import fastdetr
from fastdetr.bench.seeded import drawn_page
from fastdetr.models.detr import DETR
from fastdetr.weights.export import export
from fastdetr.weights.tensors import locate


@pytest.fixture(scope="module")
def folder():
    try:
        return locate("microsoft/table-transformer-detection")
    except OSError as error:
        pytest.skip(str(error))


@torch.no_grad()
def their_detections(folder, page):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    model = transformers.TableTransformerForObjectDetection.from_pretrained(folder)
    outputs = model(**processor(page, return_tensors="pt"))
    (result,) = processor.post_process_object_detection(outputs, threshold=0.5, target_sizes=[page.size[::-1]])
    order = result["scores"].argsort(descending=True)
    return {name: values[order] for name, values in result.items()}


def test_it_finds_the_tables_that_transformers_finds_and_exports_back(folder, tmp_path):
    page, tables = drawn_page(seed=0)
    model = fastdetr.from_pretrained(folder)
    assert type(model) is DETR and model.config.pre_norm and model.replayable
    (ours,) = fastdetr.Predictor(model, device="cpu")(page)
    assert ours["names"] == ["table"] * len(tables)
    assert box_iou(torch.tensor(tables).float(), ours["boxes"]).amax(1).min() > 0.7

    export(model, "transformers", tmp_path)
    for source in (folder, tmp_path):
        expected = their_detections(source, page)
        torch.testing.assert_close({name: ours[name] for name in expected}, expected, atol=1e-3, rtol=1e-4)
