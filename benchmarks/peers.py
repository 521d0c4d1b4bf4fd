"""What a user could install instead, as further providers for a workload's case.

A provider's first word is its package, whose version is recorded. One that cannot be imported or
refuses the call is reported and left out.
"""

import functools
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from deformable_peers import deformable_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

import fastdetr
from fastdetr.bench.layers import DROPOUT
from fastdetr.bench.matching import padded_cost
from fastdetr.bench.seeded import seeded_model
from fastdetr.config import ModelConfig
from fastdetr.weights import onnx_format, transformers_format


def linear_assignment(inputs, device):
    cost, counts = inputs["cost"], inputs["counts"]

    def per_image():
        """None of them takes a ragged batch, so each image's layers and groups are one call."""
        return (cost[:, image, :, :, :count].flatten(0, 1) for image, count in enumerate(counts) if count)

    def rectangular(load):
        def provider(padded):
            solve = load()
            return (lambda: solve(cost.flatten(0, 2))) if padded else lambda: [solve(part) for part in per_image()]

        # Padding columns cost the same for every query, so they leave the optimum as it is.
        ragged = len(set(counts)) > 1 and device.type == "cuda"
        return {"": functools.partial(provider, False)} | (
            {" padded": functools.partial(provider, True)} if ragged else {}
        )

    def torch_linear_assignment():
        from torch_linear_assignment import batch_linear_assignment

        return batch_linear_assignment

    def birder():
        from birder.ops.linear_assignment import LinearAssignment

        return LinearAssignment()

    def lapx(name, threads):
        import lap

        solve = functools.partial(getattr(lap, name), extend_cost=True, return_cost=False, n_threads=threads)
        flip = cost.stride(3) == 1
        return lambda: [solve((part.mT if flip else part).cpu().numpy()) for part in per_image()]

    providers = {
        f"{load.__name__.replace('_', '-')}{suffix}": provider
        for load in (torch_linear_assignment, birder)
        for suffix, provider in rectangular(load).items()
    }
    for name in ("lapjvs_batch", "lapjvx_batch"):
        providers |= {
            f"lapx {name} {n} threads": functools.partial(lapx, name, n) for n in {1, torch.get_num_threads()}
        }
    return providers


def match_cost(inputs, device):
    def compiled():
        return functools.partial(torch.compile(padded_cost, dynamic=False), *inputs["arguments"])

    return {"torch compiled": compiled} if device.type == "cuda" else {}


def criterion(inputs, device):
    family, names = inputs["family"], ["labels", "boxes", "cardinality"]

    def checked(losses_of):
        step = inputs["timed_with"](losses_of)
        torch.testing.assert_close(step()[0], inputs["loss"](), rtol=1e-3, atol=0)
        return step

    def transformers():
        from transformers.loss import loss_deformable_detr as deformable
        from transformers.loss import loss_for_object_detection as detr
        from transformers.loss import loss_lw_detr as lw

        if family.class_cost == "softmax":
            theirs = detr.ImageLoss(detr.HungarianMatcher(1, 5, 2), family.logits - 1, 0.1, names).to(device)
        elif family.groups == 1:
            theirs = deformable.DeformableDetrImageLoss(
                deformable.DeformableDetrHungarianMatcher(1, 5, 2), family.logits, 0.25, names
            )
        else:
            theirs = lw.LwDetrImageLoss(lw.LwDetrHungarianMatcher(1, 5, 2), family.logits, 0.25, names, family.groups)

        def renamed(layer):
            return {"logits": layer["pred_logits"], "pred_boxes": layer["pred_boxes"]}

        def losses_of(outputs, targets):
            outputs = renamed(outputs) | {"auxiliary_outputs": [renamed(layer) for layer in outputs["aux_outputs"]]}
            return theirs(outputs, [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in targets])

        return checked(losses_of)

    def rfdetr():
        from rfdetr.models.criterion import SetCriterion
        from rfdetr.models.matcher import HungarianMatcher

        return checked(
            SetCriterion(family.logits, HungarianMatcher(1, 5, 2), {}, 0.25, names, family.groups, ia_bce_loss=True).to(
                device
            )
        )

    return ({"transformers": transformers} if family.key == "boxes" else {}) | (
        {"rfdetr": rfdetr} if family.groups > 1 else {}
    )


def attention(inputs, device):
    leaves, grad, padding, query_padding = (inputs[name] for name in ("leaves", "grad", "padding", "query_padding"))

    def sdpa(kind):
        def step():
            with sdpa_kernel(kind):
                return torch.autograd.grad(
                    F.scaled_dot_product_attention(*leaves, ~padding[:, None, None], DROPOUT), leaves, grad
                )

        return step

    def flash():
        real = [padding.new_ones(len(padding), grad.shape[2]) if query_padding is None else ~query_padding, ~padding]
        *packed, packed_grad = (
            t.detach().transpose(1, 2)[real[side]] for t, side in zip((*leaves, grad), (0, 1, 1, 0), strict=True)
        )
        starts = [F.pad(own.sum(1).cumsum(0), (1, 0)).int() for own in real]
        arguments = (
            *(t.requires_grad_() for t in packed),
            *starts,
            *(int(own.sum(1).max()) for own in real),
            DROPOUT,
            False,
            False,
        )
        return lambda: torch.autograd.grad(torch.ops.aten._flash_attention_forward(*arguments)[0], packed, packed_grad)

    kinds = {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    providers = {f"torch sdpa {name}": functools.partial(sdpa, kind) for name, kind in kinds.items()} | {
        "torch flash packed": flash
    }
    return providers if device.type == "cuda" else {}


def transformers_detr(model, **settings):
    """With our model's weights."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    kind = transformers.DetrForSegmentation if model.config.masks else transformers.DetrForObjectDetection
    with tempfile.TemporaryDirectory() as folder:
        transformers_format.write(model, Path(folder))
        theirs = kind.from_pretrained(folder, **settings)
        for tensor in theirs.state_dict(keep_vars=True).values():  # off the file's memory map
            tensor.data = tensor.data.clone()
    return theirs.to(next(model.parameters()).device)


def _variants(device, compile_mode):
    """By provider: how to prepare their model, and the memory format of its input."""
    plain, last = torch.contiguous_format, torch.channels_last
    variants = {
        "transformers": (lambda m: m, plain),
        "transformers channels-last": (lambda m: m, last),
        "fastdetr patch": (fastdetr.patch, plain),
    }
    if device.type == "cuda":
        variants["transformers compiled"] = functools.partial(torch.compile, mode=compile_mode), last
    return variants


@functools.cache
def our_onnx():
    """The seeded DETR-R50, as `fastdetr export` writes it."""
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx_format.write(seeded_model(ModelConfig(), torch.device("cpu")), path)
        return openvino.Core().read_model(path.read_bytes())


def inference(inputs, device):
    batches = inputs["batches"]

    def transformers(prepare, layout):
        # Half-precision weights spare it a cast per layer, as ours are spared.
        dtype = torch.float16 if device.type == "cuda" else torch.float32
        theirs = prepare(transformers_detr(inputs["model"]).to(dtype, memory_format=layout).eval())
        given = [(batch.tensors.to(dtype, memory_format=layout), ~batch.mask) for batch in batches]
        return inputs["timed_with"](lambda batch: theirs(*batch), given)

    def onnx_runtime():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        program = torch.onnx.export(transformers_detr(inputs["model"]).eval(), (batches[0].tensors,), verbose=False)
        session = onnxruntime.InferenceSession(program.model_proto.SerializeToString(), options)
        return lambda: session.run(None, {"pixel_values": batches[0].tensors.numpy()})

    def openvino(precision):
        """On our own ONNX export."""
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        compiled = openvino.Core().compile_model(our_onnx(), "CPU", settings)
        feed = {"images": batches[0].tensors.numpy(), "mask": batches[0].mask.numpy()}
        return lambda: compiled(feed)

    def ours_in_bf16():
        predictor = fastdetr.Predictor(inputs["model"], device=device, precision="bf16")
        return lambda: [predictor.infer(batch) for batch in inputs["our_batches"]]

    providers = {
        name: functools.partial(transformers, *variant)
        for name, variant in _variants(device, "reduce-overhead").items()
    }
    if device.type == "cpu" and len(batches) == 1:
        providers |= {
            "onnxruntime": onnx_runtime,
            "openvino fp32": functools.partial(openvino, "f32"),
            "openvino bf16": functools.partial(openvino, "bf16"),
            "fastdetr bf16": ours_in_bf16,
        }
    return providers


def training_step(inputs, device):
    def transformers(prepare, layout):
        ours = inputs["new_model"]()
        theirs = (
            transformers_detr(ours, attention_dropout=0.1, activation_dropout=0.1, auxiliary_loss=True)
            .to(memory_format=layout)
            .train()
        )
        for name, parameter in theirs.named_parameters():  # loading forgets what was frozen
            is_early = "backbone" in name and not any(f"layer{stage}" in name for stage in (2, 3, 4))
            parameter.requires_grad_(not is_early and not name.startswith("detr."))
        theirs = prepare(theirs)

        def loss_of(images, targets):
            height, width = images.mask.shape[1:]
            labels = [{**target, "class_labels": target["labels"]} for target in targets]
            for label in labels if "masks" in labels[0] else ():
                label["masks"] = F.pad(
                    label["masks"], (0, width - label["masks"].shape[2], 0, height - label["masks"].shape[1])
                )
            return theirs(images.tensors.contiguous(memory_format=layout), ~images.mask, labels=labels).loss

        return inputs["timed_with"](theirs, loss_of)

    if inputs["config"].architecture != "detr":
        return {}
    return {name: functools.partial(transformers, *variant) for name, variant in _variants(device, None).items()}


def providers_for(workload, case, device):
    by_op = {
        function.__name__: function
        for function in (
            linear_assignment,
            deformable_attention,
            match_cost,
            criterion,
            attention,
            inference,
            training_step,
        )
    }
    return by_op[workload.op](case.inputs, device) if workload.op in by_op else {}
