"""The first release's outputs, report keys and stored files. tests/released.py says how to pin."""

import json
import pickle
from pathlib import Path

import bitlathe
import numpy as np
import pytest
import released

FIXTURES = Path(__file__).parent / "fixtures"
PINNED = json.loads(released.PINS.read_text())
# What every stored fixture was made from.
WEIGHTS = np.cos(np.arange(32 * 36, dtype=np.float64) ** 2).astype(np.float32).reshape(32, 36)


@pytest.fixture(scope="module")
def observed(tmp_path_factory):
    return released.observe(released.Command(), tmp_path_factory.mktemp("released"))


def test_outputs_have_their_pinned_bytes(observed):
    assert observed[0] == PINNED["bytes"]


def test_reports_keep_every_released_key(observed):
    lost = {job: set(keys.split()) - observed[1][job] for job, keys in PINNED["keys"].items()}
    assert not {job: keys for job, keys in lost.items() if keys}


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_pickles_of_tensors_and_statistics_load(version):
    tensor, statistics = pickle.loads((FIXTURES / f"pickles-v{version}.pickle").read_bytes())[:2]
    assert tensor == bitlathe.quantize(WEIGHTS, "uint4,group:12")
    assert isinstance(tensor.dequantize(), np.ndarray)
    assert statistics.num_samples == WEIGHTS.size and statistics.max == WEIGHTS.max()


def test_a_stored_pickle_of_a_hessian_loads():
    hessian = pickle.loads((FIXTURES / "pickles-v2.pickle").read_bytes())[2]
    assert hessian.num_samples == 32
    np.testing.assert_allclose(hessian.matrix(), WEIGHTS.T @ WEIGHTS, atol=1e-4)


def small_network(weights):
    import torch

    model = torch.nn.Sequential(torch.nn.Conv2d(4, 32, 3, bias=False), torch.nn.Linear(36, 32))
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor(weights).view(32, 4, 3, 3))
        model[1].weight.copy_(torch.tensor(weights))
        model[1].bias.copy_(torch.tensor(weights[:, 0]))
    return bitlathe.quantize(model, activations="exact", only_faster=False)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_stored_modules_and_state_dicts_load(version):
    import torch

    image = torch.linspace(-1, 1, 4 * 3 * 38).view(1, 4, 3, 38)
    wanted = small_network(WEIGHTS)(image)
    module = torch.load(FIXTURES / f"module-v{version}.pt", weights_only=False)
    assert torch.equal(module(image), wanted)
    other = small_network(np.zeros_like(WEIGHTS))
    other.load_state_dict(torch.load(FIXTURES / f"state-dict-v{version}.pt"))
    assert torch.equal(other(image), wanted)


def test_a_stored_folder_and_a_graphs_weights_load():
    import torch
    import transformers

    ids, wanted = torch.load(FIXTURES / "pretrained-v3" / "ids-and-states.pt")
    model = transformers.AutoModel.from_pretrained(FIXTURES / "pretrained-v3")
    assert model.h[0].mlp.c_fc.scheme == "int8,channel"
    assert torch.allclose(model(ids)[0], wanted, atol=1e-4)

    stored = torch.tensor(np.fromfile(FIXTURES / "operator-weights-v3.npz", np.uint8))
    x = torch.linspace(-1, 1, 36)
    assert torch.equal(
        torch.ops.bitlathe.product(stored, [32, 36], x), small_network(WEIGHTS)[1](x)
    )


def test_what_a_later_release_stored_is_refused(monkeypatch):
    model = small_network(WEIGHTS)
    things = [model, model[1].quantized_weight, bitlathe.CalibrationData(), bitlathe.Hessian(2)]
    state, pickles = model.state_dict(), [pickle.dumps(thing) for thing in things]
    monkeypatch.setattr("bitlathe._pickling.VERSION", 1)
    for load in [
        lambda: model.load_state_dict(state),
        *(lambda p=p: pickle.loads(p) for p in pickles),
    ]:
        with pytest.raises(bitlathe.Error, match=r"has version 3.*upgrade"):
            load()
