"""Each kind of quantized layer beside PyTorch's own, and as a module among modules."""

import copy
import io
import subprocess
import sys

import bitlathe as bl
import pytest
import torch
from bitlathe.nn import QuantizedLayer
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(found, expected, bound):
    for new, old in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        if old is None or not old.is_floating_point():
            assert new is old or torch.equal(new, old)
        else:
            assert (new.shape, new.dtype) == (old.shape, old.dtype)
            assert (new - old).float().norm() <= bound * old.float().norm()


def check(layer, *calls):
    """Each call is a function of a layer. Its f32 form is PyTorch's, and its int8 form is near."""
    layer.eval()
    exact = bl.quantize(layer, "f32", only_faster=False)
    small = bl.quantize(layer, only_faster=False)
    assert small.quantization_report["quantized"] == {"": "int8,channel"}
    # As the first release stored it.
    migrated = bl.quantize(layer, only_faster=False)
    migrated.load_state_dict(layer.state_dict())
    reloaded = copy.deepcopy(exact)
    reloaded.load_state_dict(small.state_dict())
    for call in calls:
        assert_close(call(exact), call(layer), 1e-5)
        assert_close(call(migrated), call(layer), 1e-5)
        assert_close(call(small), call(layer), 0.03)
        assert_close(call(reloaded), call(small), 0)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer.load_state_dict(small.state_dict(), strict=False)
    return small


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (nn.Conv1d, dict(kernel_size=5, stride=2, padding=3, dilation=2, groups=2)),
        (nn.Conv1d, dict(kernel_size=4, padding="same", padding_mode="circular")),
        (nn.Conv3d, dict(kernel_size=(3, 2, 1), stride=(2, 1, 3), padding=(1, 0, 2), groups=3)),
        (nn.Conv3d, dict(kernel_size=2, dilation=(2, 1, 2), padding=(0, 1, 2), bias=False)),
        (nn.ConvTranspose1d, dict(kernel_size=7, stride=4, padding=2, output_padding=3)),
        (nn.ConvTranspose2d, dict(kernel_size=(3, 2), stride=2, dilation=(1, 3), groups=2)),
        (nn.ConvTranspose3d, dict(kernel_size=2, stride=(1, 2, 3), padding=1, bias=False)),
    ],
    ids=str,
)
def test_convolutions(kind, settings):
    layer = kind(6, 18, **settings)
    x = torch.randn(2, 6, *[9, 6, 7][: len(layer.kernel_size)])
    small = check(layer, lambda it: it(x), lambda it: it(x[0]))
    assert small(x).is_contiguous()
    assert_close(small.weight + 0, layer.weight, 0.01)


def test_a_transposed_convolution_takes_an_output_size():
    x = torch.randn(1, 6, 5, 5)
    check(nn.ConvTranspose2d(6, 4, 3, 2), lambda it: it(x, output_size=(12, 11)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize(
    "settings",
    [dict(bias=False), dict(num_layers=2, bidirectional=True, batch_first=True)],
    ids=str,
)
def test_recurrent_layers(kind, settings):
    layer, x = kind(10, 21, **settings), torch.randn(4, 4, 10)
    hidden = torch.randn(4 if layer.bidirectional else 1, 4, 21)
    state = (hidden, -hidden) if kind is nn.LSTM else hidden
    packed = pack_padded_sequence(x, [2, 4, 1, 3], layer.batch_first, enforce_sorted=False)
    calls = [(x[:3],), (x, state), (x[0],), (packed,), (packed, state)]
    small = check(layer, *(lambda it, call=call: it(*call) for call in calls))
    assert_close(small.weight_hh_l0 + 0, layer.weight_hh_l0, 0.01)
    with pytest.raises(bl.Error, match="state needs shape"):
        small(x[:3, :3], state)


@pytest.mark.parametrize(
    "settings", [{}, dict(batch_first=True, kdim=9, vdim=9, bias=False)], ids=str
)
def test_attention(settings):
    layer = nn.MultiheadAttention(24, 3, **settings)
    q, k = torch.randn(5, 5, 24), torch.randn(5, 5, layer.kdim)
    padding, causal = (
        torch.arange(5) > torch.arange(5)[:, None],
        torch.full((5, 5), -torch.inf).triu(1),
    )
    each_head = torch.randn(15, 5, 5)
    check(
        layer,
        lambda it: it(q, k, k),
        lambda it: it(q, k, -k, padding, False, causal < 0),
        lambda it: it(q, k, k, attn_mask=causal, is_causal=True, need_weights=False),
        lambda it: it(q, k, k, attn_mask=each_head, average_attn_weights=False),
        lambda it: it(q[0, :3], k[0], k[0], padding[2]),
    )


def test_embeddings_and_their_tied_heads():
    ids = torch.randint(99, (3, 7))
    small = check(
        nn.Embedding(99, 40, padding_idx=1), lambda it: it(ids), lambda it: it(ids[0, 0].int())
    )
    with pytest.raises(bl.Error, match="no row 99"):
        small(ids * 0 + 99)

    model = nn.Sequential(nn.Embedding(99, 64), nn.Linear(64, 99))
    model[1].weight = model[0].weight
    small = bl.quantize(model, "int4")
    assert small.quantization_report["quantized"] == dict.fromkeys("01", "int8,channel")
    assert sum(it.nbytes for it in small.state_dict().values()) < model[0].weight.nbytes / 3
    assert_close(small(ids), model(ids), 0.02)
    twin = copy.deepcopy(small)
    twin.load_state_dict(model.state_dict())
    assert_close(twin(ids), model(ids), 1e-5)
    skipped = bl.quantize(model, exclude="1").quantization_report["skipped"]
    assert skipped == {"0": "its weight is tied to 1", "1": "excluded"}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.line = nn.Embedding(99, 64), nn.Conv1d(64, 64, 3, padding=1)
        self.plane = nn.Sequential(nn.Conv2d(64, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU())
        self.up, self.recurrent = (
            nn.ConvTranspose2d(64, 64, 2, 2),
            nn.LSTM(64, 64, batch_first=True),
        )
        self.attend = nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)

    def forward(self, ids):
        x = self.line(self.table(ids).transpose(1, 2))
        x = self.up(self.plane(x.unsqueeze(2))).mean(2).transpose(1, 2)
        return self.attend(self.recurrent(x)[0])


@pytest.fixture(scope="module")
def everything():
    torch.manual_seed(0)
    ids = torch.randint(99, (32, 6))
    return bl.quantize(Everything().eval(), calibration=ids), ids[:3]


def test_it_compiles_into_one_graph(everything):
    small, ids = everything
    compiled = torch.compile(small, fullgraph=True, backend="aot_eager")
    assert_close(compiled(ids), small(ids), 1e-4)
    with torch.enable_grad():
        output = compiled(ids)
        with pytest.raises(bl.Error, match="for inference"):
            output.sum().backward()


def test_an_exported_program_runs_in_another_process(everything, tmp_path):
    small, ids = everything
    program = torch.export.export(small, (ids,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    torch.export.save(program, tmp_path / "small.pt2")
    torch.save((ids[:2], small(ids[:2])), tmp_path / "pair.pt")
    script = """
import torch, bitlathe.nn
ids, expected = torch.load("pair.pt")
assert torch.allclose(torch.export.load("small.pt2").module()(ids), expected, atol=1e-3)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_it_goes_to_a_spawned_process(everything):
    small, ids = everything
    process = torch.multiprocessing.get_context("spawn").Process(target=small, args=(ids,))
    process.start()
    process.join()
    assert process.exitcode == 0


def test_it_follows_a_change_of_type_and_can_be_inspected(everything):
    small, ids = everything
    narrow = copy.deepcopy(small).bfloat16()
    assert (
        narrow(ids).dtype == narrow.table.weight.dtype == narrow.line.bias.dtype == torch.bfloat16
    )
    assert_close(narrow(ids).float(), small(ids), 0.05)
    for layer in narrow.modules():
        if isinstance(layer, QuantizedLayer):
            assert next(layer.parameters()).dtype == torch.bfloat16

    class Reader(nn.Module):
        def forward(self, x):
            return x.to(self.layer.weight.dtype)

    reader = Reader()
    reader.layer = narrow.line
    assert "torch.bfloat16" in torch.fx.symbolic_trace(reader).code
    assert "scheme='int8,channel'" in repr(small)


def test_a_calibrated_state_fits_a_plainly_quantized_model(everything):
    small, ids = everything
    file = io.BytesIO()
    torch.save(small.state_dict(), file)
    file.seek(0)
    plain = bl.quantize(Everything().eval())
    plain.load_state_dict(torch.load(file))
    assert_close(plain(ids), small(ids), 2e-3)
    fused = bl.quantize(Everything().eval(), calibration=ids.repeat(16, 1))
    fused.load_state_dict(small.state_dict())
    assert torch.equal(fused(ids), small(ids))
