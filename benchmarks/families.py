"""Workloads for the families that transformers has too: Table Transformer's pages, and fine-tuning steps."""

import functools
import tempfile

import torch

import fastdetr
from fastdetr.bench.inputs import FAMILIES as TARGET_KINDS
from fastdetr.bench.seeded import INFERENCE_KERNELS, drawn_page, random_batch
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.models.families import FAMILIES
from fastdetr.runtime.devices import autocast, pick_dtype
from fastdetr.training.objective import GraphedObjective, Objective
from fastdetr.training.optimization import Optimization
from fastdetr.training.recipes import completed

TABLES = "microsoft/table-transformer-detection"
STEPS = 40  # in one call, beside which the start of `transformers.Trainer.train` is small
# The published small models: RT-DETRv2 on a ResNet-18, and D-FINE-S.
_SMALL = {"hidden_expansion": 0.5, "decoder_layers": 3, "freeze_backbone_batch_norms": False}
NETWORKS = {
    "rt_detr_v2": _SMALL
    | {
        "encoder_in_channels": [128, 256, 512],
        "backbone_config": {
            "model_type": "rt_detr_resnet",
            "layer_type": "basic",
            "depths": [2, 2, 2, 2],
            "hidden_sizes": [64, 128, 256, 512],
            "out_indices": [2, 3, 4],
        },
    },
    "d_fine": _SMALL
    | {
        "encoder_in_channels": [256, 512, 1024],
        "depth_mult": 0.34,
        "decoder_n_points": [3, 6, 3],
        "backbone_config": {
            "model_type": "hgnet_v2",
            "stem_channels": [3, 16, 16],
            "stage_in_channels": [16, 64, 256, 512],
            "stage_mid_channels": [16, 32, 64, 128],
            "stage_out_channels": [64, 256, 512, 1024],
            "hidden_sizes": [64, 256, 512, 1024],
            "stage_num_blocks": [1, 1, 2, 1],
            "stage_numb_of_layers": [3, 3, 3, 3],
            "use_learnable_affine_block": True,
            "out_indices": [2, 3, 4],
        },
    },
}


def table_case(device):
    """From pages to detections, with the trained weights."""
    import transformers

    pages = [drawn_page(seed)[0] for seed in range(3)]
    dtype = pick_dtype("auto", device, training=False)

    def ours():
        predictor = fastdetr.Predictor(TABLES, device=device)
        return lambda: [predictor(page)[0] for page in pages]

    def theirs():
        processor = transformers.AutoImageProcessor.from_pretrained(TABLES)
        model = transformers.TableTransformerForObjectDetection.from_pretrained(TABLES).to(device)

        def detect(page):
            with torch.inference_mode(), autocast(device, dtype):
                outputs = model(**processor(page, return_tensors="pt").to(device))
            (result,) = processor.post_process_object_detection(outputs, 0.5, [page.size[::-1]])
            return {name: values.cpu() for name, values in result.items()}

        return lambda: [detect(page) for page in pages]

    def check():
        actual, expected = ([result["boxes"].sort(0).values for result in side()()] for side in (ours, theirs))
        assert all(len(boxes) for boxes in expected), "a page has no detections to compare"
        torch.testing.assert_close(actual, expected, atol=0.01 if dtype == torch.float32 else 3, rtol=0)

    return Case({OURS: ours, "transformers": theirs}, check, steps_per_call=len(pages), is_one_op=False)


def seeded_detector(family, network, **settings):
    """transformers starts RT-DETR's BatchNorms with gains near zero, from which nothing passes."""
    torch.manual_seed(0)
    fields = {**FAMILIES[family].model_settings, "transformers_config": network, "aux_loss": True, **settings}
    model = fastdetr.models.build(fastdetr.ModelConfig(architecture=family, **fields))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d | torch.nn.Conv2d):
            module.reset_parameters()
    return model


def fine_tuning_case(inputs, family, batch_size, device, size=640, steps=STEPS):
    """Both sides take prepared, pinned batches from the host. Only ours keeps a moving average too."""
    import transformers

    on_gpu = device.type == "cuda"
    dtype = pick_dtype("auto", device, training=True)
    new_model = functools.partial(seeded_detector, family, NETWORKS[family], target_size=(size, size))
    batches = []
    for _ in range(8):
        targets = inputs.targets(TARGET_KINDS["deformable"], batch_size)
        batch = random_batch([(size, size)] * batch_size, targets, 32 if on_gpu else None, "cpu")
        batches.append(batch.pin_memory() if on_gpu else batch)

    def their_inputs(batch):
        pixels = (batch.pixels / 255).contiguous()
        labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in batch.target_dicts()]
        return {"pixel_values": pixels.pin_memory() if on_gpu else pixels, "labels": labels}

    def our_loss(model):
        eager = Objective(model.to(device), torch.nn.Identity(), dtype)
        objective = GraphedObjective(eager) if eager.can_be_captured(device) else eager
        return lambda batch: objective(batch.to(device), torch.full((), float(sum(batch.counts)), device=device))[0]

    def ours():
        model = new_model()
        loss_of = our_loss(model)
        optimization = Optimization(model, completed(fastdetr.TrainConfig(model=family)), 10**6, dtype)

        def run():
            for step in range(steps):
                loss_of(batches[step % len(batches)]).backward()
                optimization.step(step)

        return run

    def theirs():
        prepared = [their_inputs(batch) for batch in batches]
        arguments = transformers.TrainingArguments(
            output_dir=tempfile.gettempdir(),  # nothing is saved
            per_device_train_batch_size=1,  # an item is a whole batch
            max_steps=steps,
            learning_rate=1e-4,
            max_grad_norm=0.1,
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            use_cpu=not on_gpu,
            dataloader_pin_memory=False,
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        network = new_model().exportable().network.requires_grad_(True)
        items = [prepared[step % len(prepared)] for step in range(steps)]
        trainer = transformers.Trainer(network, arguments, data_collator=lambda one: one[0], train_dataset=items)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.train

    def check():
        """The two draw other noise for their denoising queries, so the losses agree only roughly."""
        model = new_model()
        network = model.exportable().network.to(device).train()
        given = their_inputs(batches[0])
        labels = [{name: values.to(device) for name, values in target.items()} for target in given["labels"]]
        with torch.no_grad():
            expected = network(given["pixel_values"].to(device), labels=labels).loss
        loss_of = our_loss(model)
        losses = [loss_of(batches[0]).detach() for _ in range(3 if on_gpu else 1)]  # the third is a replay
        torch.testing.assert_close(losses[-1], expected, rtol=0.1, atol=0)

    return Case({OURS: ours, "transformers.Trainer": theirs}, check, steps_per_call=steps, is_one_op=False)


def workloads(inputs):
    yield Workload("table_transformer", "850x1100 pages", table_case, INFERENCE_KERNELS)
    kernels = "deformable_attention", "match_cost", "linear_assignment", "set_loss"
    for family in NETWORKS:
        for batch in (4, 16):
            make = functools.partial(fine_tuning_case, inputs, family, batch)
            yield Workload("fine_tuning", f"{family} 640x640 batch {batch}", make, kernels, gpu_only=True)
