import copy

import pytest
import torch
from torch import nn

import fastdetr
from fastdetr.nn.level_shapes import level_shapes

SHAPES = [(6, 9), (3, 5)]
STARTS = [0, 54]


def trained_module():
    module = fastdetr.MSDeformAttn(d_model=24, n_levels=2, n_heads=2, n_points=3)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module


def arguments(reference_size=2, device="cpu"):
    """The query, the references, the flattened levels and their padding."""
    tensors = torch.randn(2, 7, 24), torch.rand(2, 7, 2, reference_size), torch.randn(2, 69, 24)
    return *(tensor.to(device).requires_grad_() for tensor in tensors), (torch.rand(2, 69) < 0.2).to(device)


@pytest.mark.parametrize("reference_size", [2, 4])
def test_gives_the_outputs_and_gradients_of_transformers_module(reference_size):
    from transformers.models.deformable_detr import DeformableDetrConfig, modeling_deformable_detr

    ours = trained_module()
    config = DeformableDetrConfig(d_model=24, num_feature_levels=2)
    with pytest.warns(UserWarning, match="power of 2"):
        theirs = modeling_deformable_detr.DeformableDetrMultiscaleDeformableAttention(config, 2, 3)
    theirs.load_state_dict(ours.state_dict())
    query, references, levels, padding = arguments(reference_size)
    shapes = torch.tensor(SHAPES)
    actual = ours(query, references, levels, shapes, torch.tensor(STARTS), padding)
    expected, _ = theirs(
        query, ~padding, levels, reference_points=references, spatial_shapes=shapes, spatial_shapes_list=SHAPES
    )
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(output.sin().sum(), [query, references, levels, *module.parameters()])
        for output, module in ((actual, ours), (expected, theirs))
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=2e-4)


def test_heads_start_out_looking_in_their_own_directions():
    offsets = fastdetr.MSDeformAttn(16, 1, 8, 2).sampling_offsets.bias.view(8, 2, 2)
    compass = torch.tensor([[1.0, 0], [1, 1], [0, 1], [-1, 1], [-1, 0], [-1, -1], [0, -1], [1, -1]])
    torch.testing.assert_close(offsets, torch.stack([compass, 2 * compass], dim=1))


def test_a_hook_on_a_projection_is_honoured():
    module = trained_module()
    module.value_proj.register_forward_hook(lambda layer, inputs, output: 0 * output)
    query, references, levels, _ = arguments()
    torch.testing.assert_close(module(query, references, levels, SHAPES), module.output_proj.bias.expand(2, 7, -1))


@pytest.mark.parametrize(
    ("shapes", "starts", "message"),
    [
        ([(6, 9), (3, 4)], None, "add up to 66 pixels"),
        ([(3, 23)], None, "the module has 2 levels"),
        (torch.tensor(SHAPES), torch.tensor([0, 50]), r"must start at \[0, 54\]"),
    ],
)
def test_levels_that_do_not_fit_are_named(shapes, starts, message):
    with pytest.raises(ValueError, match=message):
        trained_module()(*arguments()[:3], shapes, starts)


class WithShapes(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = trained_module()

    def forward(self, query, references, levels, padding):
        return self.attention(query, references, levels, SHAPES, None, padding)


def test_compiles_as_one_graph():
    module, given = WithShapes(), arguments()
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(*given), module(*given))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("dynamo", [True, False])
def test_exports_to_onnx(tmp_path, dynamo):
    import onnxruntime

    module = WithShapes().eval()
    *example, padding = arguments(4)
    names = ["query", "references", "levels", "padding"]
    example = *(tensor.detach() for tensor in example), torch.zeros_like(padding)
    torch.onnx.export(module, example, tmp_path / "model.onnx", input_names=names, dynamo=dynamo, verbose=False)
    given = arguments(4)
    feed = {name: tensor.detach().numpy() for name, tensor in zip(names, given, strict=True)}
    (output,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    torch.testing.assert_close(torch.from_numpy(output), module(*given))


@pytest.mark.gpu
def test_a_step_waits_for_nothing_and_can_be_captured():
    module = trained_module()
    on_gpu = copy.deepcopy(module).cuda()
    query, references, levels, padding = arguments(device="cuda")
    shapes, starts = torch.tensor(SHAPES).cuda(), torch.tensor(STARTS).cuda()

    def step():
        return torch.autograd.grad(on_gpu(query, references, levels, shapes, starts, padding).sum(), levels)[0]

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # reads the shapes, once
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    graph.replay()
    output = module(query.cpu(), references.cpu(), levels.cpu(), SHAPES, STARTS, padding.cpu())
    torch.testing.assert_close(replayed, torch.autograd.grad(output.sum(), levels)[0], rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
def test_shapes_changed_in_place_are_read_again():
    shapes = torch.tensor([[2, 3]]).cuda()
    assert level_shapes(shapes) == [[2, 3]]
    shapes.copy_(shapes.flip(1))
    assert level_shapes(shapes) == [[3, 2]]
