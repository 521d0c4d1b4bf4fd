"""The fused convolutions against the hosts' own code, which is run on an unpatched copy."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
import transformers
from helpers import DEVICE
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops import FrozenBatchNorm2d

import fastdetr
from fastdetr.nn.resnet import Block


def unit(channels=8, size=3, stride=1, bias=False):
    return nn.Sequential(nn.Conv2d(8, channels, size, stride, size // 2, bias=bias), nn.BatchNorm2d(channels))


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.other = unit(), unit(size=1, bias=True), unit()
        self.single = unit(channels=1, size=1)
        self.relu, self.overwrite = nn.ReLU(), nn.SiLU(inplace=True)
        self.missing, self.has_shortcut = None, True


class RepVGG(Layers):
    def forward(self, x):
        if hasattr(self, "deployed"):
            return self.relu(self.deployed(x))
        side = 0 if self.missing is None else self.missing(x)
        return self.relu(self.narrow(x) + self.wide(x) + side)


class OverwritesAnInput(Layers):
    def forward(self, x):
        x = self.relu(self.other(x))
        first = self.wide(x)
        second = self.overwrite(x)
        third = self.narrow(x)
        x += first
        return first + second + third


class UsesAValueTwice(Layers):
    def forward(self, x):
        out = self.wide(x)
        alias = out
        if self.has_shortcut:
            out += x
        return self.relu(alias) + out + out


class Broadcasts(Layers):
    def forward(self, x):
        return self.relu(self.single(x) + self.wide(x)) + (self.single(x) + x)


class Scaled(BasicBlock):
    def forward(self, x):
        return self.relu(self.bn1(self.conv1(x)) * 0.5)


class Views(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = RepVGG(), RepVGG()

    def forward(self, x):
        return self.second(self.first(x).view(len(x), -1).view(x.shape)).view(len(x), -1)


def backbone(kind, **settings):
    return kind(kind.config_class(num_channels=8, **settings))


def bottleneck(norm=FrozenBatchNorm2d):
    downsample = nn.Sequential(nn.Conv2d(8, 16, 1, 2, bias=False), norm(16))
    return Bottleneck(8, 4, 2, downsample, norm_layer=norm)


HOSTS = {
    "torchvision frozen": bottleneck,
    "torchvision live": lambda: bottleneck(nn.BatchNorm2d),
    "timm": lambda: timm.models.resnet.BasicBlock(8, 8),
    "transformers": lambda: backbone(
        transformers.RTDetrResNetBackbone, embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2]
    ),
    "RepVGG": RepVGG,
    "a value used twice": UsesAValueTwice,
    "broadcasting": Broadcasts,
    "views": Views,
    "edited": lambda: Scaled(8, 8, norm_layer=FrozenBatchNorm2d),
}


def pair(host):
    for name, tensor in host.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5)))
    return host.to(DEVICE), fastdetr.patch(copy.deepcopy(host))


def run(network, grad=True):
    x = torch.randn(2, 8, 12, 10, generator=torch.Generator().manual_seed(0)).to(DEVICE).requires_grad_(grad)
    with torch.set_grad_enabled(grad):
        out = network(x)
    out = out if isinstance(out, torch.Tensor) else out.feature_maps[-1]
    assert out.is_contiguous()
    if not grad:
        return [out]
    return [out, *torch.autograd.grad(out.square().mean(), [x, *network.parameters()], materialize_grads=True)]


def assert_same(host, patched, grad=True):
    torch.testing.assert_close(run(patched, grad), run(host, grad), atol=2e-5, rtol=1e-4)
    torch.testing.assert_close(patched.state_dict(), host.state_dict())


def operations(network):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run(network, grad=False)
    return [event.name for event in profile.events() if event.cpu_parent is None]


@pytest.mark.parametrize("name", HOSTS)
def test_results_gradients_and_statistics_stay(name):
    host, patched = pair(HOSTS[name]())
    for training in (True, False):
        for grad in (True, False):
            assert_same(host.train(training), patched.train(training), grad)


def test_a_deferred_convolution_reads_its_input_before_that_is_overwritten():
    assert_same(*pair(OverwritesAnInput().eval()), grad=False)


@pytest.mark.parametrize(("name", "convolutions"), [("torchvision frozen", 4), ("timm", 2), ("RepVGG", 1)])
def test_inference_leaves_no_norm_and_merges_branches(name, convolutions):
    _, patched = pair(HOSTS[name]().eval())
    run(patched, grad=False)
    names = operations(patched)
    assert sum("conv" in name for name in names) == convolutions
    assert not any("batch_norm" in name for name in names)


def test_an_instance_norm_before_a_block_gets_the_right_gradient_for_one_image():
    networks = pair(nn.Sequential(nn.InstanceNorm2d(8), unit(), nn.InstanceNorm2d(8), unit(), nn.Tanh()))
    for network in networks:
        network.register_forward_pre_hook(lambda _, inputs: inputs[0][:1])
    assert_same(*networks)


def test_the_kernel_gives_the_same():
    host, patched = pair(bottleneck())
    with fastdetr.backend("fused"):
        assert_same(host, patched)


def test_autocast_and_half_weights():
    host, patched = pair(RepVGG().eval())
    (expected,) = run(host, grad=False)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        (cast,) = run(patched, grad=False)
    patched.bfloat16().register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    for actual in (cast, *run(patched, grad=False)):
        assert actual.dtype == torch.bfloat16
        torch.testing.assert_close(actual.float(), expected, atol=0.06, rtol=0.02)


def doubled(module, inputs, out):
    return 2 * out


def shift_the_norm(block, inputs):
    block.bn2.running_mean.data += 1


EDITS = {
    "replaced relu": lambda block: setattr(block, "relu", nn.LeakyReLU(0.3)),
    "hooked relu": lambda block: block.relu.register_forward_hook(doubled),
    "hooked convolution": lambda block: block.conv2.register_forward_hook(doubled),
    "hooked norm": lambda block: block.bn3.register_forward_hook(doubled),
    "hooked shortcut": lambda block: block.downsample.register_forward_hook(doubled),
    "hooked shortcut norm": lambda block: block.downsample[1].register_forward_hook(doubled),
    "hooked block": lambda block: block.register_forward_hook(doubled),
    "backward hook": lambda block: block.conv2.register_full_backward_pre_hook(lambda _, grads: (3 * grads[0],)),
    "norm's forward": lambda block: setattr(block.bn1, "forward", torch.sin),
    "longer shortcut": lambda block: block.downsample.append(nn.Tanh()),
    "epsilon": lambda block: setattr(block.bn2, "eps", 0.5),
    "weights": lambda block: block.bn1.weight.data.mul_(3),
}


@pytest.mark.parametrize("edit", [*EDITS.values(), lambda block: block.register_forward_pre_hook(shift_the_norm)])
def test_an_edit_after_patching_is_honoured(edit):
    networks = pair(nn.Sequential(BasicBlock(8, 8, norm_layer=FrozenBatchNorm2d), bottleneck()))
    for network in networks:
        run(network)
        edit(network[1])
    assert_same(*networks)
    assert_same(*networks, grad=False)


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_our_own_resnet_honours_edits_as_torchvisions_does(edit):
    theirs, _ = pair(bottleneck())
    ours = Block(copy.deepcopy(theirs))
    ours.register_forward_hook(lambda _, __, out: out.contiguous())
    edit(theirs)
    edit(ours)
    assert_same(theirs, ours)


def test_a_hook_on_all_modules_is_honoured():
    networks = pair(bottleneck())
    with nn.modules.module.register_module_forward_hook(doubled):
        assert_same(*networks)


def test_an_edited_class_is_honoured(monkeypatch):
    networks = pair(bottleneck())
    monkeypatch.setattr(FrozenBatchNorm2d, "forward", lambda self, x: x - self.running_mean[:, None, None])
    assert_same(*networks)
    assert "its <lambda> is edited" in "".join(fastdetr.patch(bottleneck()).patch_report)
    monkeypatch.setattr(Bottleneck, "forward", lambda self, x: self.conv1(x) / 3)
    assert_same(*networks)


def test_the_report_says_why_a_block_is_left():
    assert "left 1 Scaled (backbone): its forward does more" in "".join(pair(HOSTS["edited"]())[1].patch_report)


def test_deploying_copying_and_compiling_work():
    host, patched = pair(RepVGG().eval())
    for again in (pickle.loads(pickle.dumps(patched)), torch.compile(patched, backend="eager", fullgraph=True)):
        torch.testing.assert_close(run(again, grad=False), run(host, grad=False))
    host.deployed = patched.deployed = nn.Conv2d(8, 8, 3, padding=1).to(DEVICE)
    assert_same(host, patched)


def test_a_whole_resnet_keeps_its_stem_and_layout():
    host, patched = pair(torchvision.models.resnet18().eval())
    images = torch.randn(1, 3, 40, 40, device=DEVICE)
    with torch.inference_mode():
        torch.testing.assert_close(patched(images), host(images), atol=1e-3, rtol=1e-4)
