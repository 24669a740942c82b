"""bitlathe.quantize(model). Float PyTorch on the dequantized weights is the oracle."""

import copy
import io

import bitlathe as bl
import pytest
import safetensors.torch
import torch
import transformers
from bitlathe.nn import QuantizedConv2d, QuantizedLayer, QuantizedLinear
from torch import nn

from bench import torch_support as support


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return support.relative_error(found.detach().float(), expected.detach().float())


def small_network():
    features = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(inplace=True))
    return nn.Sequential(features, nn.Flatten(), nn.Linear(32 * 9, 40), nn.Linear(40, 2)).eval()


@pytest.mark.parametrize(
    "settings",
    [
        dict(kernel_size=1),
        dict(kernel_size=1, groups=2, bias=False),
        dict(kernel_size=1, stride=2, padding=1),
        dict(kernel_size=3, padding=1),
        dict(kernel_size=(2, 5), stride=(3, 2), padding=(0, 6), dilation=(2, 1), groups=3),
        dict(kernel_size=3, groups=6, dilation=2),
        dict(kernel_size=(4, 2), padding="same"),
        dict(kernel_size=3, padding=2, padding_mode="reflect"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@torch.no_grad()
def test_convolutions_match_pytorch(settings):
    layer = nn.Conv2d(6, 78, **settings)
    images = torch.randn(3, 6, 13, 11)
    last = images.contiguous(memory_format=torch.channels_last)
    for scheme, activations, bound in [
        ("int8", "exact", 1e-6),
        ("bf16", "exact", 1e-6),
        ("int8", "int7", 0.015),
        ("uint8,tensor", "int8", 0.008),
        ("int4", "int7", 0.01),
    ]:
        quantized = bl.quantize(layer, scheme, activations=activations, only_faster=False)
        assert isinstance(quantized, QuantizedConv2d)
        oracle = copy.deepcopy(layer)
        oracle.weight.copy_(quantized.weight)
        assert error(oracle.weight, layer.weight) < (0.1 if scheme == "int4" else 0.005)
        for batch in (images, last, images[0], images[:, :, 1:, ::2], last[1:, :, 2:]):
            assert error(quantized(batch), oracle(batch)) < bound
        assert quantized(images).is_contiguous()
        assert quantized(last).is_contiguous(memory_format=torch.channels_last)
        assert quantized(images[:0]).shape == oracle(images[:0]).shape


@torch.no_grad()
def test_inputs_longer_than_a_batch_and_sums_longer_than_a_segment():
    for layer, shape in [
        (nn.Conv2d(40, 16, 3), (3, 40, 70, 70)),
        (nn.Conv2d(4000, 16, 3), (1, 4000, 4, 4)),
    ]:
        images = torch.randn(shape)
        for activations in ("int7", "exact"):
            assert error(bl.quantize(layer, activations=activations)(images), layer(images)) < 0.025


@torch.no_grad()
def test_linear_follows_the_documented_formula():
    layer, x = nn.Linear(200, 50), torch.randn(4, 9, 200)
    quantized = bl.quantize(layer, activations="int7")
    low, high = x.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 127
    low -= step * (low / step - (low / step).round()).clamp(-0.49, 0.49)
    weight = quantized.quantized_weight
    assert weight.codes.abs().amax(1).eq(127).all()
    expected = (((x - low) / step).round() * step + low) @ weight.dequantize().T + layer.bias
    assert error(quantized(x), expected) < 2e-4
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        assert error(bl.quantize(layer.to(dtype))(x.to(dtype)), expected.to(dtype)) < 0.02


@torch.no_grad()
def test_zeros_stay_zero_beside_values_of_both_signs():
    layer, x = nn.Linear(2048, 64, bias=False), torch.zeros(8, 2048)
    layer.weight.uniform_(0.5, 1)
    x[:, 0], x[:, 1] = -0.17, 9
    assert error(bl.quantize(layer)(x), layer(x)) < 0.02


def test_the_copy_has_quantized_layers_and_the_original_is_untouched():
    model, x = small_network(), torch.randn(2, 16, 5, 5)
    before = copy.deepcopy(model.state_dict())
    quantized = bl.quantize(model)
    report = quantized.quantization_report
    assert report["quantized"] == {"0.0": "int8,channel", "2": "int8,channel"}
    assert list(report["skipped"]) == ["3"] and "narrow" in report["skipped"]["3"]
    assert error(quantized(x), model(x)) < 0.03
    quantized[3].weight.data.zero_()
    assert type(model[0][0]) is nn.Conv2d
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    for exclude in (["0"], "*.0", [nn.Conv2d]):
        assert list(bl.quantize(model, exclude=exclude).quantization_report["quantized"]) == ["2"]
    with pytest.raises(bl.Error, match="matches none"):
        bl.quantize(model, exclude=["head"])
    model[2].weight.data[1, 1] = torch.nan
    with pytest.raises(bl.Error, match=r"2\.weight.*nan"):
        bl.quantize(model)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_layers_that_would_break_or_slow_down_are_left_and_listed():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared = nn.Linear(64, 64)
    model = nn.ModuleDict(
        {
            "embedding": nn.EmbeddingBag(64, 64),
            "max_norm": nn.Embedding(64, 64, max_norm=1),
            "proj_size": nn.LSTM(64, 64, proj_size=32),
            "tied": nn.Linear(64, 64),
            "subclass": Doubled(64, 64),
            "hooks": nn.utils.weight_norm(nn.Linear(64, 64)),
            "narrow": nn.Conv2d(512, 512, 3, groups=512),
            "few": nn.Linear(32, 32),
            "meta": nn.Linear(64, 64, device="meta"),
            "twice": nn.ModuleList([shared, shared]),
        }
    )
    model["tied"].weight = model["embedding"].weight
    quantized = bl.quantize(model)
    skipped = quantized.quantization_report["skipped"]
    assert len(skipped) == 8 and all(name in reason for name, reason in skipped.items())
    assert quantized["tied"].weight is quantized["embedding"].weight
    assert isinstance(quantized["twice"][0], QuantizedLinear)
    assert quantized["twice"][0] is quantized["twice"][1]


def test_gradients_are_a_clear_error():
    quantized = bl.quantize(small_network())
    with pytest.raises(bl.Error, match="for inference"):
        quantized(torch.randn(2, 16, 5, 5)).sum().backward()
    with pytest.raises(bl.Error, match="cannot change"):
        quantized[2].weight.zero_()


@pytest.mark.parametrize("scheme", ["int8", "uint4", "f16"])
@torch.no_grad()
def test_the_result_saves_and_loads(scheme):
    quantized, x = bl.quantize(small_network(), scheme), torch.randn(2, 16, 5, 5)
    file = io.BytesIO()
    torch.save(quantized, file)
    file.seek(0)
    fresh = bl.quantize(small_network())
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(quantized.state_dict())))
    for loaded in (torch.load(file, weights_only=False), copy.deepcopy(quantized), fresh):
        assert torch.equal(loaded(x), quantized(x))
    with pytest.raises(RuntimeError, match=r"Missing.*quantized_weight"):
        fresh.load_state_dict(small_network().state_dict())


@torch.no_grad()
def test_models_that_look_at_their_layers_weights_still_run():
    ids = torch.randint(90, (2, 12))
    gpt2 = transformers.GPT2Config(vocab_size=99, n_embd=64, n_layer=1, n_head=2)
    t5 = transformers.T5Config(vocab_size=99, d_model=64, d_ff=96, num_layers=1, num_heads=2)
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 96, batch_first=True), 2)
    for model, x, layers in [
        (transformers.GPT2LMHeadModel(gpt2), ids, 7),
        (transformers.T5EncoderModel(t5), ids, 8),
        (encoder, torch.randn(2, 12, 64), 12),
    ]:
        quantized = bl.quantize(model.eval())
        assert sum(isinstance(each, QuantizedLayer) for each in quantized.modules()) == layers
        assert 0 < error(quantized(x)[0], model(x)[0]) < 0.04


@pytest.mark.models
@pytest.mark.filterwarnings("ignore")
@torch.inference_mode()
def test_distilbert_is_closer_to_float_than_quantize_dynamic():
    network = support.distilbert(32)
    model, inputs = network.model, support.take(network.unseen, 64)
    rival = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    models = (rival, bl.quantize(model), bl.quantize(model, calibration=network.seen))
    expected = support.logits(model, inputs)
    theirs, plain, calibrated = (error(support.logits(it, inputs), expected) for it in models)
    assert calibrated < min(plain, 0.04) and plain < theirs


@pytest.mark.models
@pytest.mark.filterwarnings("ignore")
@torch.inference_mode()
def test_resnet_is_smaller_and_sees_the_same():
    network = support.NETWORKS["ResNet-50"](16)
    quantized = bl.quantize(network.model, calibration=network.seen)
    assert support.state_bytes(network.model) / support.state_bytes(quantized) > 3.8
    assert len(quantized.quantization_report["fused"]) == 53
    assert error(support.logits(quantized, network.unseen), network.expected) < 0.05
