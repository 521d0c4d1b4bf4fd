"""`patch` on transformers' deformable attention, with transformers itself as the oracle."""

import copy
import importlib
import pickle

import pytest
import torch
import transformers
from helpers import DEVICE, random_targets
from torch import nn

import fastdetr
from fastdetr.integrations.deformable_layers import DeformableDETRLayer
from fastdetr.integrations.machinery.known_code import KNOWN
from fastdetr.integrations.machinery.swapping import CannotPatch

SHAPES = [(6, 9), (3, 5), (2, 2)]
PIXELS = 73
PREFIXES = {
    "deformable_detr": "DeformableDetr",
    "grounding_dino": "GroundingDino",
    "mm_grounding_dino": "MMGroundingDino",
    "rt_detr": "RTDetr",
    "lw_detr": "LwDetr",
    "rf_detr": "RfDetr",
    "omdet_turbo": "OmDetTurbo",
    "pp_doclayout_v2": "PPDocLayoutV2",
    "pp_doclayout_v3": "PPDocLayoutV3",
    "pp_doclayout_v4": "PPDocLayoutV4",
    "rt_detr_v2": "RTDetrV2",
    "d_fine": "DFine",
    "deimv2": "Deimv2",
    "mask2former": "Mask2Former",
    "oneformer": "OneFormer",
}
IN_BOXES = ("rt_detr_v2", "d_fine", "deimv2")
LAYERS = {
    "deformable_detr": "EncoderLayer",
    "grounding_dino": "DeformableLayer",
    "mm_grounding_dino": "DeformableLayer",
    "mask2former": "PixelDecoderEncoderLayer",
    "oneformer": "PixelDecoderEncoderLayer",
}


def modeling(model):
    return importlib.import_module(f"transformers.models.{model}.modeling_{model}")


def config_of(**changes):
    """Each module reads a few of these."""
    widths = dict.fromkeys(["d_model", "feature_size", "conv_dim"], 32)
    widths |= dict.fromkeys(["encoder_ffn_dim", "encoder_feedforward_dim"], 48)
    counts = dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_attention_heads"], 2)
    counts |= dict(num_feature_levels=3, decoder_n_levels=3, encoder_n_points=4, decoder_n_points=4)
    others = dict(dropout=0.0, activation_dropout=0.0, activation_function="relu", layer_norm_eps=1e-3)
    others |= dict(decoder_offset_scale=0.7, decoder_method="default", disable_custom_kernels=False, is_training=True)
    return transformers.PretrainedConfig(**widths | counts | others | changes)


def perturbed(module, scale=0.2):
    """As initialised, samples lie on pixel centres, where the gradient jumps."""
    for parameter in module.parameters():
        parameter.data += scale * torch.randn_like(parameter)
    return module.to(DEVICE)


def attention_of(model, **changes):
    if model in ("mask2former", "oneformer"):
        kind = getattr(modeling(model), f"{PREFIXES[model]}PixelDecoderEncoderMultiscaleDeformableAttention")
        return perturbed(kind(32, 2, 3, 4))
    kind = getattr(modeling(model), f"{PREFIXES[model]}MultiscaleDeformableAttention")
    return perturbed(kind(config_of(**changes)) if model in IN_BOXES else kind(config_of(**changes), 2, 4))


def layer_of(model, **changes):
    return perturbed(getattr(modeling(model), PREFIXES[model] + LAYERS[model])(config_of(**changes)))


def arguments_for(model, layer=False):
    def leaf(tensor):
        return tensor.to(DEVICE).requires_grad_()

    queries = PIXELS if layer else 7
    given = {
        "hidden_states": leaf(torch.randn(2, queries, 32)),
        "attention_mask": None if model in ("d_fine", "deimv2") else (torch.rand(2, PIXELS) < 0.6).to(DEVICE),
        "reference_points": leaf(torch.rand(2, queries, 1, 4) if model in IN_BOXES else torch.rand(2, queries, 3, 2)),
        "spatial_shapes_list": SHAPES,
    }
    positions = "spatial_position_embeddings" if layer and model == "deformable_detr" else "position_embeddings"
    given[positions] = leaf(torch.randn(2, queries, 32))
    if not layer:
        given["encoder_hidden_states"] = leaf(torch.randn(2, PIXELS, 32))
    if model != "mask2former":
        given["spatial_shapes"] = torch.tensor(SHAPES).to(DEVICE)
    return given


def results(module, given):
    """All outputs, and the gradients that flow from all of them."""
    outputs = module(**given)
    outputs = [output + 0 for output in (outputs if isinstance(outputs, tuple) else [outputs])]
    leaves = [tensor for tensor in [*given.values(), *module.parameters()] if getattr(tensor, "requires_grad", False)]
    return outputs, torch.autograd.grad(sum(output.sin().sum() for output in outputs), leaves, allow_unused=True)


def assert_agree(patched, module, given):
    torch.testing.assert_close(results(patched, given), results(module, given), atol=5e-4, rtol=1e-4)


def patched_copy(module):
    return pickle.loads(pickle.dumps(fastdetr.patch(copy.deepcopy(module))))


def calls_grid_sample(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return any(event.name.startswith("aten::grid_sampler") for event in profile.events())


@pytest.mark.parametrize("model", PREFIXES)
def test_every_models_attention_is_fused(model, fallbacks):
    module = attention_of(model)
    patched = patched_copy(module)
    assert "fused deformable attention" in "".join(patched.patch_report)
    assert_agree(patched, module, arguments_for(model))
    assert not fallbacks


@pytest.mark.parametrize("model", IN_BOXES)
def test_discrete_sampling_and_unequal_points(model):
    module = attention_of(model, decoder_method="discrete", decoder_n_points=4 if model == "rt_detr_v2" else [3, 6, 2])
    assert_agree(patched_copy(module), module, arguments_for(model))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("model", LAYERS)
def test_every_models_encoder_layer_is_fused(model, activation, fallbacks):
    layer = layer_of(model, activation_function=activation)
    patched = patched_copy(layer)
    assert "fused dropout" in "".join(patched.patch_report)
    assert_agree(patched, layer, arguments_for(model, layer=True) | {"output_attentions": activation == "relu"})
    assert all("weights are recorded" in line for line in fallbacks)


@pytest.mark.parametrize("model", ["deformable_detr", "mask2former", "d_fine"])
def test_recorded_weights_get_the_gradient_of_the_output(model):
    def gradient(module):
        recorded = []
        module.register_forward_hook(lambda _, __, outputs: recorded.append(outputs[1]))
        output, _ = module(**given)
        return torch.autograd.grad(output.sum(), recorded)

    module = attention_of(model)
    given = arguments_for(model)
    patched = patched_copy(module)
    torch.testing.assert_close(gradient(patched), gradient(module), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("rates", [(1.0, 0.0), (0.0, 1.0)])
@pytest.mark.parametrize("model", LAYERS)
def test_each_dropout_keeps_its_own_rate(model, rates, trains):
    """Dropping everything is the one rate that needs no common random numbers."""
    layer = layer_of(model, dropout=rates[0], activation_dropout=rates[1]).train(trains)
    assert_agree(patched_copy(layer), layer, arguments_for(model, layer=True))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_feed_forward_in_blocks_has_the_gradient_of_what_it_computed(dropout, monkeypatch):
    """The weights are another set than the module holds by the time of the backward pass."""
    monkeypatch.setattr("fastdetr.cpu.feed_forward._HIDDEN_ENTRIES_PER_BLOCK", 48 * 20)
    layer, given = layer_of("deformable_detr", activation_dropout=dropout), arguments_for("deformable_detr", layer=True)
    patched = patched_copy(layer)
    weight = torch.randn_like(layer.mlp.fc2.weight, requires_grad=True)

    def step(module):
        torch.manual_seed(1)
        output = torch.func.functional_call(module, {"mlp.fc2.weight": weight}, kwargs=given)
        return output, torch.autograd.grad(output.sin().sum(), [weight, given["hidden_states"]])

    actual = step(patched)
    monkeypatch.setattr("fastdetr.cpu.feed_forward.checkpoint", lambda function, block, **_: function(block))
    torch.testing.assert_close(actual, step(patched if dropout else layer), atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("model", ["deformable_detr", "mask2former", "rt_detr_v2", "d_fine"])
def test_an_edited_module_keeps_its_code_over_our_op(model, monkeypatch):
    module, given = attention_of(model), arguments_for(model)
    kind = type(module)
    monkeypatch.setattr(kind, "forward", torch.autocast("cpu", enabled=False)(kind.forward))
    patched = patched_copy(module)
    assert "its own code runs, over our deformable attention op, because" in "".join(patched.patch_report)
    assert_agree(patched, module, given)
    assert not calls_grid_sample(lambda: patched(**given))
    with fastdetr.backend("reference"):
        assert torch.equal(patched(**given)[0], module(**given)[0])


def halved(function):
    return lambda *arguments: 0.5 * function(*arguments)


def edit_global(module, monkeypatch):
    host = modeling("mask2former")
    monkeypatch.setattr(host, "multi_scale_deformable_attention", halved(host.multi_scale_deformable_attention))


def edit_core(module, monkeypatch):
    module.ms_deformable_attn_core = halved(modeling("d_fine").multi_scale_deformable_attention_v2)


def hook(name):
    return lambda module, _: module.get_submodule(name).register_forward_hook(lambda _, __, output: 0.5 * output)


@pytest.mark.parametrize("before", [True, False], ids=["before patch", "after patch"])
@pytest.mark.parametrize(
    ("model", "edit"),
    [
        ("mask2former", edit_global),
        ("d_fine", edit_core),
        *[
            ("deformable_detr", hook(name))
            for name in ("self_attn.attn", "self_attn.value_proj", "mlp", "mlp.activation_fn", "final_layer_norm")
        ],
    ],
)
def test_edits_are_honoured(model, edit, before, monkeypatch):
    module = layer_of(model) if model in LAYERS else attention_of(model)
    given = arguments_for(model, layer=model in LAYERS)
    patched = copy.deepcopy(module)
    if not before:
        fastdetr.patch(patched)
    edit(patched, monkeypatch)
    if edit is not edit_global:
        edit(module, monkeypatch)
    if before:
        fastdetr.patch(patched)
    assert_agree(patched, module, given)


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.Linear, nn.ReLU])
def test_a_monkeypatch_of_a_bypassed_pytorch_class_is_honoured(kind, monkeypatch):
    layer = layer_of("deformable_detr")
    patched = patched_copy(layer)
    monkeypatch.setattr(kind, "forward", halved(kind.forward))
    assert_agree(patched, layer, arguments_for("deformable_detr", layer=True))


@pytest.fixture
def new_release(monkeypatch):
    """Makes the installed transformers look like a release with other code than any that is recorded."""
    for known in KNOWN.values():
        versions = [version | {"releases": [], "digests": ["forward:0"]} for version in known.versions]
        monkeypatch.setattr(known, "versions", versions)
        monkeypatch.setattr(known, "_verdicts", {})


@pytest.mark.usefixtures("new_release")
@pytest.mark.parametrize("model", ["deformable_detr", "grounding_dino", "mask2former", "rt_detr_v2", "d_fine"])
def test_a_new_release_is_fused_after_a_trial(model):
    module = layer_of(model) if model in LAYERS else attention_of(model)
    assert not any("own code" in line or "left" in line for line in fastdetr.patch(module).patch_report)


@pytest.mark.usefixtures("new_release")
def test_a_new_release_that_computes_something_else_stays(monkeypatch):
    monkeypatch.setattr(DeformableDETRLayer, "fused_forward", lambda self, hidden_states, **_: hidden_states)
    report = fastdetr.patch(layer_of("deformable_detr")).patch_report
    assert any(line.startswith("left 1 DeformableDetrEncoderLayer") for line in report)


@pytest.mark.parametrize("model", ["deformable_detr", "mask2former", "d_fine"])
@pytest.mark.parametrize("whole", [True, False], ids=["fused", "own code"])
def test_compiles_as_one_graph(model, whole, monkeypatch):
    module = layer_of(model).eval() if model in LAYERS else attention_of(model)
    given = arguments_for(model, layer=model in LAYERS)
    if not whole:
        monkeypatch.setattr("fastdetr.integrations.deformable_modules.replace_whole", refuse)
    torch.compiler.reset()
    compiled = torch.compile(patched_copy(module), fullgraph=True, backend="aot_eager")
    assert_agree(compiled, module, given)
    assert not calls_grid_sample(lambda: compiled(**given))


def refuse(*arguments):
    raise CannotPatch("this test says so")


def small_detector(device=DEVICE, **changes):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1] * 4, out_features=["stage2", "stage3"]
    )
    sizes = dict(d_model=32, encoder_layers=2, decoder_layers=2, encoder_ffn_dim=48, decoder_ffn_dim=48)
    sizes |= dict(encoder_attention_heads=2, decoder_attention_heads=2, num_queries=12, num_feature_levels=3)
    settings = dict(backbone_config=backbone, num_labels=4, dropout=0.0, auxiliary_loss=True, with_box_refine=True)
    config = transformers.DeformableDetrConfig(**sizes | settings | changes)
    return perturbed(transformers.DeformableDetrForObjectDetection(config), 0.05).to(device).train()


def batch(device=DEVICE):
    mask = torch.ones(2, 64, 96, dtype=torch.long)
    mask[1, 40:] = 0
    targets = random_targets([3, 1], 4, device)
    labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in targets]
    return {"pixel_values": torch.randn(2, 3, 64, 96).to(device), "pixel_mask": mask.to(device), "labels": labels}


@pytest.mark.parametrize("changes", [{}, {"two_stage": True, "two_stage_num_proposals": 12}])
def test_a_small_deformable_detr_trains_step_by_step_as_unpatched(changes, fallbacks):
    model = small_detector(**changes)
    batches = [batch() for _ in range(8)]

    def train(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
        losses = []
        for given in batches:
            losses.append(model(**given).loss)
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses), nn.utils.parameters_to_vector(model.parameters())

    start = nn.utils.parameters_to_vector(model.parameters())
    losses, weights = train(patched_copy(model))
    expected_losses, expected_weights = train(model)
    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)
    assert (weights - expected_weights).norm() < 1e-3 * (expected_weights - start).norm()
    assert not fallbacks


def test_attentions_and_hidden_states_can_be_recorded():
    model = small_detector().eval()
    model.set_attn_implementation("eager")
    given = batch() | {"labels": None, "output_attentions": True, "output_hidden_states": True}
    actual, expected = patched_copy(model)(**given), model(**given)
    for name in ("encoder_attentions", "cross_attentions", "encoder_hidden_states"):
        assert [type(tensor) for tensor in actual[name]] == [torch.Tensor] * len(expected[name])
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-4)


def test_a_checkpointed_layer_is_recomputed_with_the_same_dropout():
    model, given = fastdetr.patch(small_detector(dropout=0.3)), batch()
    calls = []
    model.model.encoder.layers[0].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))

    def gradients():
        torch.manual_seed(1)
        return torch.autograd.grad(model(**given).loss, model.model.encoder.parameters())

    expected = gradients()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["grounding_dino", "rt_detr_v2"])
def test_a_patched_step_under_autocast_waits_for_nothing(model):
    module = layer_of(model) if model in LAYERS else attention_of(model)
    given = arguments_for(model, layer=model in LAYERS)
    patched = patched_copy(module)
    with torch.autocast("cuda", torch.float16):
        results(patched, given)
        torch.cuda.set_sync_debug_mode("error")
        try:
            outputs, gradients = results(patched, given)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    expected_outputs, expected_gradients = results(module, given)
    assert (outputs[0] - expected_outputs[0]).norm() < 0.01 * expected_outputs[0].norm()
    assert (gradients[-2] - expected_gradients[-2]).norm() < 0.05 * expected_gradients[-2].norm()
