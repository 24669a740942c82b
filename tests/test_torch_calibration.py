"""bitlathe.quantize(model) with calibration, a limit on the error, or a metric."""

import bitlathe as bl
import pytest
import torch
from bitlathe.nn import FusedBatchNorm, QuantizedLayer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from bench.torch_support import relative_error


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def correlated(count, width=64):
    directions = torch.randn(8, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(count, 8) @ directions + 0.1 * torch.randn(count, width)


def chain(layers):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(layers)))
    for layer in model:
        nn.init.orthogonal_(layer.weight)
    return model.eval()


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, x, scale=None):
        return {"y": self.layer(x if scale is None else x * scale)}


def test_every_form_of_the_same_samples_gives_the_same_model():
    model, x, labels = TwoInputs(), correlated(64), torch.arange(64)
    ones = torch.ones(64, 1)
    forms = [
        x.numpy(),
        x.split(16),
        iter(x.split(32)),
        (x, labels),
        [(x, ones)],
        {"x": x, "scale": ones, "labels": labels, "file": ["a.png"] * 64},
        DataLoader(TensorDataset(x, labels), batch_size=8),
        DataLoader([{"x": row, "label": 1} for row in x], batch_size=16),
    ]
    expected = bl.quantize(model, calibration=x)
    assert expected.quantization_report["samples"] == {"fitting": 48, "choosing": 0, "final": 16}
    for form in forms:
        assert torch.equal(bl.quantize(model, calibration=form)(x)["y"], expected(x)["y"])
    wanted = relative_error(expected(x[48:])["y"], model(x[48:])["y"])
    assert expected.quantization_report["error"] == pytest.approx(wanted, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(calibration=[]), "no samples"),
        (dict(calibration="images/"), "DataLoader"),
        (dict(calibration=torch.ones(4, 7)), r"tensors of \[\[4, 7\]\]"),
        (dict(max_error=0.1), "calibration="),
        (dict(calibration=torch.ones(4, 64), max_error=-1), "0.02"),
        (dict(calibration=torch.ones(4, 64), metric=lambda outputs, targets: 1), "targets"),
    ],
)
def test_bad_arguments_name_their_cure(options, words):
    with pytest.raises(bl.Error, match=words):
        bl.quantize(chain(1), **options)


def test_random_numbers_are_no_error():
    class Noisy(nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    small = bl.quantize(nn.Sequential(chain(1), Noisy()), calibration=correlated(64))
    assert small.quantization_report["error"] < 0.02


def test_few_samples_get_a_warning():
    for count, words in ((1, "served both"), (8, "few samples")):
        with pytest.warns(UserWarning, match=words):
            bl.quantize(chain(1), calibration=correlated(count))


def errors(model, x, fresh, scheme="int8"):
    small = (bl.quantize(model, scheme, **options) for options in ({}, {"calibration": x}))
    return [relative_error(it(fresh), model(fresh)) for it in small]


def test_error_feedback_helps_where_inputs_are_alike():
    plain, fitted = errors(chain(1), correlated(512), correlated(64), "int4")
    assert fitted < plain / 2


@pytest.mark.parametrize("kind", [nn.Linear, nn.Conv1d])
def test_huge_channels_are_smoothed(kind):
    layer = nn.Linear(64, 64) if kind is nn.Linear else nn.Conv1d(64, 64, 3, padding=1, groups=2)
    gains = torch.ones(64)
    gains[5::32] = 100
    layer.weight[:, 5::32] /= 100
    x = torch.randn(320, 9, 64) * gains
    x = x if kind is nn.Linear else x.transpose(1, 2)
    plain, fitted = errors(layer, x[:256], x[256:])
    assert fitted < plain / 5


def test_bias_correction_removes_the_mean_error():
    layer, x = nn.Linear(64, 64, bias=False), torch.rand(512, 64)
    small = bl.quantize(layer, "int4", calibration=x, activations="exact")
    assert (small(x[:448]) - layer(x[:448])).mean(0).abs().max() < 1e-4


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.conv = style, nn.Conv2d(32, 32, 3, padding=1, bias=style == "plain")
        self.norm, self.clamp, self.relu = nn.BatchNorm2d(32), nn.ReLU6(), nn.ReLU()
        self.shortcut = nn.Identity()
        for values in (self.norm.weight, self.norm.bias, self.norm.running_mean):
            values.normal_()

    def forward(self, x):
        y = self.conv(x)
        if self.style == "branching" and y.max() > 1e6:
            return y
        z = self.clamp(self.norm(y))
        z += y if self.style == "read twice" else x
        return self.relu(z)


class Network(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.block = Block(style)

    def forward(self, x):
        y = self.block(x) + (self.block.conv(x) if self.block.style == "called outside" else 0)
        return y.view(len(y), -1) if self.block.style == "viewed" else y.mean((2, 3))


@pytest.mark.parametrize("style", ["plain", "viewed", "branching", "read twice", "called outside"])
def test_only_what_is_provably_the_same_is_fused(style):
    model, x = Network(style).eval(), 3 * torch.randn(32, 32, 5, 5)
    small = bl.quantize(model, calibration=x)
    is_fused = style in ("plain", "viewed")
    expected = {"block.conv": ["block.norm", "block.clamp"]} if is_fused else {}
    assert small.quantization_report["fused"] == expected
    assert isinstance(small.block.norm, FusedBatchNorm) == is_fused
    assert relative_error(small(x), model(x)) < 0.02
    assert type(model.block.norm) is nn.BatchNorm2d and not model.block.relu.inplace
    assert small(x * torch.nan).isnan().all()


class Offset(nn.Module):
    """The signal rides on an offset of its own for each sample, which takes up all the codes."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(65, 64)
        nn.init.orthogonal_(self.layer.weight[:, :64].data)
        self.layer.weight[:, 64] = 1

    def forward(self, x):
        offset = 300 * x[:, :1]
        return self.layer(torch.cat([x + offset, 0 * offset], 1)) - offset * self.layer_sums

    def settle(self):
        self.layer_sums = self.layer.weight[:, :64].sum(1)
        return self


def fragile_chain():
    model = chain(12)
    model[3], model[8] = Offset().settle(), Offset().settle()
    return model


def test_the_fewest_layers_stay_in_float():
    model, x = fragile_chain(), torch.randn(320, 64)
    assert bl.quantize(model, calibration=x[:256]).quantization_report["error"] > 0.2
    small = bl.quantize(model, calibration=x[:256], max_error=0.1)
    report = small.quantization_report
    assert set(report["skipped"]) == {"3.layer", "8.layer"} and report["met"]
    assert relative_error(small(x[256:]), model(x[256:])) < 0.1
    assert small[3].layer.weight is not model[3].layer.weight
    with pytest.warns(UserWarning, match="cannot be met"):
        whole = bl.quantize(model, calibration=x, max_error=0)
    assert not whole.quantization_report["met"]
    assert not any(isinstance(it, QuantizedLayer) for it in whole.modules())


def test_narrow_layers_get_more_bits_before_floats():
    model, x = chain(6), torch.randn(320, 64)
    report = bl.quantize(model, "int4", calibration=x, max_error=0.15).quantization_report
    assert {it[:4] for it in report["quantized"].values()} == {"int4", "int8"}
    assert report["met"] and not report["skipped"]


def test_a_metric_decides():
    model, x = fragile_chain(), torch.randn(1024, 64)
    labels = model(x)[:, :2].argmax(1)

    def accuracy(outputs, targets):
        return (outputs[:, :2].argmax(1) == targets).float().mean()

    for options in (
        dict(metric=accuracy, calibration=(x, labels)),
        dict(metric=lambda it: accuracy(it(x), labels), calibration=x),
        dict(metric=lambda it: accuracy(it(x), labels)),
    ):
        report = bl.quantize(model, max_error=0.04, **options).quantization_report
        assert set(report["skipped"]) == {"3.layer", "8.layer"}
        assert report["float_metric"] == 1 and report["metric"] >= 0.96 and report["met"]


def test_a_target_that_fresh_samples_miss_is_said():
    model, x = chain(2), correlated(64)
    x[48:] = torch.randn(16, 64)
    with pytest.warns(UserWarning, match="is not met"):
        report = bl.quantize(model, "int4", calibration=x, max_error=0.1).quantization_report
    assert report["error"] > 0.1 and not report["met"]


def test_one_scale_from_an_axis_of_length_one():
    model, x = nn.Sequential(nn.Conv2d(1, 8, 3)).eval(), torch.randn(32, 1, 8, 8)
    model[0].weight.data[:, :, 0] *= 8
    assert errors(model, x, torch.randn(8, 1, 8, 8), "int8,channel:1")[1] < 0.02
