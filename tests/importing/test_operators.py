"""An imported net gives what its PyTorch module gives. The import itself compares it with ONNX Runtime."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx.helper import make_node
from onnx_samples import Lambda, perturbed, save_module, save_operators
from torch import nn

from volnet.network.onnx_import.model import Facts, imported_model
from volnet.network.onnx_import.reading import read_onnx
from volnet.network.runtime import Runtime
from volnet.spec.dump import dump_spec, network_section
from volnet.spec.load import parse_spec

SHAPE = (4, 7, 10, 13)


def conv(*args, **options):
    return nn.Conv3d(4, 4, *args, **options)


def resized(**options):
    return Lambda(lambda x: F.interpolate(x, **options))


def squeeze_and_excite(x, one, two):
    n, c = x.shape[:2]
    return x * two(one(x.view(n, c, -1).mean(2)).relu()).sigmoid().view(n, c, 1, 1, 1)


def centre_cropped(x, down, up):
    small = up(down(F.max_pool3d(x, 2)))
    return torch.cat(
        [
            x[
                ...,
                *(
                    slice((a - b) // 2, (a + b) // 2)
                    for a, b in zip(x.shape[2:], small.shape[2:], strict=True)
                ),
            ],
            small,
        ],
        1,
    )


def padded_to_the_skip(x, up):
    small = up(F.max_pool3d(x, 2))
    lacking = [x.shape[axis] - small.shape[axis] for axis in (4, 3, 2)]
    return x + F.pad(small, [end for n in lacking for end in (n // 2, n - n // 2)])


MODULES = {
    "padding, stride and dilation": conv((2, 3, 3), stride=(1, 2, 3), padding=(1, 0, 2), dilation=(2, 1, 2)),
    "same with an even kernel": conv((2, 4, 3), padding="same"),
    "a stride beyond the kernel": conv(1, stride=2),
    "groups": nn.Conv3d(4, 6, 3, padding=1, groups=2),
    "depthwise": nn.Sequential(conv((1, 3, 5), (1, 2, 1), (0, 1, 2), groups=4), nn.GELU()),
    "depthwise, transposed": nn.ConvTranspose3d(4, 4, 3, 2, 1, groups=4),
    "wide concatenation": Lambda(
        lambda x, a, b: torch.cat([a(x), x, b(x)], 1).relu(), nn.Conv3d(4, 28, 1), nn.Conv3d(4, 9, 1)
    ),
    "depthwise, multiplied": nn.Conv3d(4, 8, 3, groups=4),
    **{
        f"{mode} padding": conv(3, padding=1, padding_mode=mode)
        for mode in ("reflect", "replicate", "circular")
    },
    "uneven zeros": nn.Sequential(nn.ConstantPad3d((0, 1, 2, 0, 1, 1), 0), conv(3, stride=2)),
    "other padding": Lambda(lambda x: F.pad(x, (1, -2, 0, 3, 0, 0, 1, 2), value=0.5)),
    "transposed": nn.ConvTranspose3d(4, 3, (1, 2, 2), (1, 2, 2)),
    "overlapping": nn.Sequential(nn.ConvTranspose3d(4, 3, 3, 2, 1, 1), nn.ReLU()),
    "overlapping unevenly": nn.ConvTranspose3d(4, 9, (3, 4, 5), (1, 2, 3), (1, 1, 0)),
    "transposed oddly": nn.ConvTranspose3d(
        4, 6, (1, 2, 3), (2, 2, 3), (0, 1, 2), (1, 1, 2), 2, dilation=(1, 1, 2)
    ),
    "batch norm first": nn.Sequential(nn.BatchNorm3d(4, 1e-2), nn.ELU(0.7), conv(1)),
    "instance norm": nn.Sequential(conv(3), nn.InstanceNorm3d(4, 1e-3, affine=True), nn.LeakyReLU(0.2)),
    "group norm": nn.Sequential(nn.GroupNorm(2, 4), nn.SiLU(), conv(1), nn.GroupNorm(1, 4, affine=False)),
    "PReLU": nn.Sequential(nn.PReLU(), conv(1), nn.InstanceNorm3d(4), nn.PReLU(4)),
    "max pooling": nn.MaxPool3d((2, 3, 3), (2, 2, 3), (0, 1, 1)),
    "max pooling, rounded up": nn.MaxPool3d(2, ceil_mode=True),
    "max pooling, dilated": nn.MaxPool3d(2, (1, 2, 3), dilation=(2, 2, 1)),
    "average": nn.AvgPool3d((1, 2, 3)),
    "average with padding": nn.AvgPool3d(3, 2, 1),
    "average without padding": nn.AvgPool3d(3, 2, 1, count_include_pad=False),
    "average, rounded up": nn.AvgPool3d(3, 2, 1, ceil_mode=True),
    "nearest": resized(scale_factor=(1, 2, 3)),
    "linear": resized(scale_factor=(1, 2, 3), mode="trilinear"),
    "aligned": resized(scale_factor=2, mode="trilinear", align_corners=True),
    "to a size": resized(size=(15, 19, 13)),
    "shrunk": resized(scale_factor=0.5, mode="trilinear", recompute_scale_factor=True),
    "slices": Lambda(lambda x: x[:, 1:3, 1:, ::3, 2:-1:2]),
    "split": Lambda(lambda x: x.chunk(2, 1)[0] * x.chunk(2, 1)[1].tanh() - x[:, 3].unsqueeze(1)),
    "constants": Lambda(
        lambda x, c: 1 - c((x - torch.arange(4.0).view(4, 1, 1, 1)) / 3).relu() * 2, conv(3, padding=1)
    ),
    "scaled residual": Lambda(
        lambda x, c: torch.max(x + 0.1 * c(x), x.mean(1, keepdim=True)), conv(3, padding=1)
    ),
    "attention gate": Lambda(lambda x, c: x * c(x).sigmoid(), nn.Conv3d(4, 1, 1)),
    "squeeze and excitation": Lambda(squeeze_and_excite, nn.Linear(4, 2), nn.Linear(2, 4)),
    "global branch": Lambda(
        lambda x: torch.cat([x, F.interpolate(F.adaptive_avg_pool3d(x, 1), x.shape[2:])], 1)
    ),
    "channels last": Lambda(
        lambda x, m: m(x.permute(0, 2, 3, 4, 1)).permute(0, 4, 1, 2, 3).softmax(1), nn.Linear(4, 3)
    ),
    "odd skip, padded": Lambda(padded_to_the_skip, nn.ConvTranspose3d(4, 4, 2, 2)),
    "odd skip, resized": Lambda(lambda x: x + F.interpolate(F.max_pool3d(x, 4), x.shape[2:])),
    "two outputs": Lambda(lambda x, c: (y := c(x), F.avg_pool3d(y, 2).sigmoid()), conv(3)),
}
ACTIVATIONS = {
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "silu": nn.SiLU(),
    "mish": nn.Mish(),
    "softplus": nn.Softplus(),
    "hard_swish": nn.Hardswish(),
    "soft_sign": nn.Softsign(),
    "tanh": nn.Tanh(),
    "clip(0, 6)": nn.ReLU6(),
    "clip": nn.Hardsigmoid(),
    "elu": nn.ELU(),
    "leaky_relu(-1)": Lambda(torch.abs),
}


def imported(path):
    model = imported_model(read_onnx(path), Facts())
    assert network_section(parse_spec(dump_spec(model.spec)).graph) == network_section(model.spec.graph)
    return model


def assert_agrees(model, module, shape, engine="direct"):
    x = 2 * torch.randn(2, *shape, generator=torch.Generator().manual_seed(1))
    with torch.no_grad():
        ours, theirs = model.network(Runtime(engine, "cpu"))(x), module(x)
    torch.testing.assert_close(
        tuple(ours.values()) if isinstance(ours, dict) else ours, theirs, rtol=1e-4, atol=1e-4
    )


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODULES)
def test_layers_on_both_engines(tmp_path, name):
    module = perturbed(MODULES[name])
    model = imported(save_module(tmp_path / "net.onnx", module, SHAPE, opset=19))
    assert_agrees(model, module, SHAPE)
    assert_agrees(model, module, SHAPE, "winograd")


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_is_one_word_however_it_was_spelt(tmp_path, name, opset):
    module = perturbed(nn.Sequential(conv(1), ACTIVATIONS[name]))
    model = imported(save_module(tmp_path / "net.onnx", module, SHAPE, opset=opset))
    assert [str(node.activation) for node in model.spec.graph.nodes.values()] == ["linear", name]
    assert_agrees(model, module, SHAPE)
    assert_agrees(model, module, SHAPE, "winograd")


def test_a_norm_over_a_large_patch_is_not_refused_for_rounding(tmp_path):
    module = perturbed(nn.Sequential(nn.ReLU(), nn.GroupNorm(1, 8)))
    model = imported(save_module(tmp_path / "net.onnx", module, (8, 32, 64, 64)))
    assert_agrees(model, module, (8, 32, 64, 64), "winograd")


def test_the_norm_of_a_wide_and_nearly_flat_image_keeps_its_digits(tmp_path):
    module = nn.InstanceNorm2d(8).eval()
    network = imported(save_module(tmp_path / "net.onnx", module, (8, 64, 512))).network(
        Runtime("auto", "cpu")
    )
    x = (torch.randn(1, 8, 1, 64, 512, generator=torch.Generator().manual_seed(0)) - 2).relu()
    x[..., 32, 256] = 1.1
    with torch.no_grad():
        torch.testing.assert_close(network(x).double(), F.instance_norm(x.double()), rtol=1e-5, atol=1e-6)


def test_activations_in_a_row(tmp_path):
    module = nn.Sequential(
        nn.SELU(), nn.GELU(), nn.Softplus(2), nn.Hardtanh(0.4, 1), nn.SiLU(), nn.CELU(2)
    ).eval()
    assert_agrees(imported(save_module(tmp_path / "net.onnx", module, SHAPE, opset=12)), module, SHAPE)


def test_a_block_is_one_node_and_its_weights_keep_their_name(tmp_path):
    block = Lambda(lambda x, c, norm: norm(x + c(x)).relu(), conv(3, padding=1), nn.GroupNorm(2, 4))
    graph = imported(save_module(tmp_path / "net.onnx", perturbed(block), SHAPE)).spec.graph
    (node,) = (graph.nodes[name] for name in graph.nodes if name != "x")
    assert (node.norm, node.groups, node.activation.type) == ("group", 2, "relu")
    assert graph.edges["layers_0"].padding == "same"


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_free_sizes_hold_for_an_unpadded_net_with_shape_arithmetic(tmp_path, opset):
    inner = Lambda(centre_cropped, conv(3), nn.Upsample(scale_factor=2))
    module = perturbed(
        nn.Sequential(conv((2, 3, 3)), inner) if opset > 9 else nn.Sequential(conv(3), nn.Upsample(None, 2))
    )
    model = imported(save_module(tmp_path / "net.onnx", module, (4, 9, 10, 12), free=True, opset=opset))
    assert_agrees(model, module, (4, 13, 18, 10))
    assert not model.spec.graph.block_dependent


def test_a_2d_net_treats_each_section_alone(tmp_path):
    layers = (
        nn.Conv2d(2, 4, 3, 2, 1),
        nn.GroupNorm(2, 4),
        nn.ConvTranspose2d(4, 2, 2, 2),
        nn.InstanceNorm2d(2),
    )
    module = perturbed(nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear")))
    model = imported(save_module(tmp_path / "net.onnx", module, (2, 8, 12)))
    assert model.spec.graph.patch == (1, 16, 24)
    sections = Lambda(lambda x: torch.stack([module(each) for each in x.unbind(2)], 2))
    for engine in ("direct", "winograd"):
        assert_agrees(model, sections, (2, 3, 8, 12), engine)


@pytest.mark.parametrize(
    "name",
    [
        "padding, stride and dilation",
        "transposed oddly",
        "max pooling",
        "to a size",
        "other padding",
        "squeeze and excitation",
    ],
)
def test_a_net_for_x_y_z_arrays_runs_on_z_y_x(tmp_path, name):
    module = perturbed(MODULES[name])
    model = imported_model(read_onnx(save_module(tmp_path / "net.onnx", module, SHAPE)), Facts(axes="ncxyz"))
    assert_agrees(model, lambda x: module(x.transpose(2, 4).contiguous()).transpose(2, 4), (4, 13, 10, 7))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_narrow_last_layers(tmp_path, channels):
    def last(x, up, norm, one, two):
        y = norm(up(x)).relu()
        return two((one(y) + y).tanh()) + up(x)

    up = nn.ConvTranspose3d(4, channels, (3, 2, 3), (2, 1, 2), (1, 0, 1), (1, 0, 1))
    same = [nn.Conv3d(channels, channels, size, padding="same") for size in (3, (1, 1, 11))]
    module = perturbed(Lambda(last, up, nn.InstanceNorm3d(channels, affine=True), *same))
    assert_agrees(
        imported(save_module(tmp_path / "net.onnx", module, (4, 3, 5, 8))), module, (4, 3, 5, 8), "winograd"
    )


def test_rewritten_layers_follow_a_change_of_their_weights(tmp_path):
    layers = (
        nn.Conv3d(4, 48, 3, groups=2),
        nn.ConvTranspose3d(48, 2, 3, 2, 1, 1),
        nn.Conv3d(2, 2, 3, padding=1),
    )
    model = imported(save_module(tmp_path / "net.onnx", perturbed(nn.Sequential(*layers)), (4, 4, 5, 10)))
    tuned, plain = (model.network(Runtime(engine, "cpu")) for engine in ("winograd", "direct"))
    x = torch.randn(1, 4, 4, 5, 10, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        for seed in (1, 2):
            torch.testing.assert_close(
                perturbed(tuned, seed)(x), perturbed(plain, seed)(x), rtol=1e-4, atol=1e-4
            )


WEIGHT = np.random.default_rng(0).normal(size=(2, 2, 3, 4))
OPERATORS = {
    "same lower": [make_node("Conv", ["x", "w"], ["y"], auto_pad="SAME_LOWER", strides=[2, 1])],
    "uneven pads": [make_node("Conv", ["x", "w"], ["y"], pads=[0, 2, 1, 0])],
    "same transposed": [make_node("ConvTranspose", ["x", "w"], ["y"], auto_pad="SAME_UPPER", strides=[2, 2])],
    "output shape": [make_node("ConvTranspose", ["x", "w"], ["y"], output_shape=[14, 19], strides=[2, 2])],
    "same pooling": [
        make_node("AveragePool", ["x"], ["y"], auto_pad="SAME_UPPER", kernel_shape=[2, 3], strides=[2, 2])
    ],
    "default resize": [make_node("Resize", ["x", "", "scales"], ["y"])],
    "group norm": [make_node("GroupNormalization", ["x", "two", "two"], ["y"], num_groups=1)],
    "unused operator": [make_node("Det", ["w"], ["unused"]), make_node("Relu", ["x"], ["y"])],
}


@pytest.mark.parametrize("name", OPERATORS)
def test_forms_that_pytorch_does_not_write(tmp_path, name):
    constants = {"w": WEIGHT, "scales": [1.0, 1, 2, 4], "two": [0.5, 2.0]}
    model = imported(save_operators(tmp_path / "net.onnx", OPERATORS[name], (1, 2, 7, 9), 21, **constants))
    assert len(model.spec.graph.nodes) == 2


def test_a_net_from_keras_has_its_channels_last(tmp_path):
    nodes = [
        make_node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        make_node("Conv", ["first", "w"], ["sums"]),
        make_node("Transpose", ["sums"], ["last"], perm=[0, 2, 3, 1]),
        make_node("Add", ["last", "bias"], ["y"]),
    ]
    model = imported(
        save_operators(tmp_path / "net.onnx", nodes, ("n", "h", "w", 2), w=WEIGHT, bias=[1.0, 2.0])
    )
    weight = torch.tensor(WEIGHT).float()[:, :, None]
    assert_agrees(model, lambda x: F.conv3d(x, weight, torch.tensor([1.0, 2.0])), (2, 2, 7, 9))
