"""Runs compressed-tensors folders in transformers, beside bitlathe's own reading of them."""

import json
import shutil

import torch
import transformers
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file

IDS = torch.randint(1, 90, (2, 24), generator=torch.Generator().manual_seed(0))
FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def tensors_of(folder):
    return {
        name: tensor
        for path in sorted(folder.glob("*.safetensors"))
        for name, tensor in load_file(path).items()
    }


def config_of(folder):
    """As the compressed-tensors package reads it."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return QuantizationConfig.model_validate(config)


def load(folder, kind=transformers.AutoModelForCausalLM):
    model, notes = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), notes
    return model


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@torch.no_grad()
def outputs(model, inputs=None):
    return model(**(inputs or {"input_ids": IDS}))[0].float()


def to_fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def round_inputs(x, arguments, divisor):
    """What the format says of a layer's inputs."""
    groups = x.unflatten(-1, (-1, arguments.group_size or x.shape[-1]))
    largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    if arguments.type == "int":
        scale = largest / 127.5
        codes = (groups / scale).round().clamp(-128, 127)
    elif arguments.num_bits == 8:
        scale = largest / 448
        codes = to_fp8(groups / scale)
    else:
        scale = (to_fp8(largest / 6 * divisor) / divisor).clamp(min=1e-30)
        nearest = ((groups / scale).abs()[..., None] - FP4_LEVELS).abs().argmin(-1)
        codes = groups.sign() * FP4_LEVELS[nearest]
    return (codes * scale).flatten(-2)


def assert_runs_as_decoded(bitlathe, folder, kind=transformers.AutoModelForCausalLM, inputs=None):
    """Gives its outputs, which are those of the weights that `dequantize` finds in it."""
    config_of(folder)
    decoded = folder.with_name(f"{folder.name}-decoded")
    shutil.rmtree(decoded, ignore_errors=True)
    bitlathe("dequantize", folder, "-o", f"{decoded}/")
    model, plain = load(folder, kind), load(decoded, kind)
    found = outputs(model, inputs)
    rounds_inputs = False
    for name, module in model.named_modules():
        scheme = getattr(module, "quantization_scheme", None)
        if isinstance(module, torch.nn.Linear) and scheme and scheme.input_activations:
            rounds_inputs = True
            how = scheme.input_activations, getattr(module, "input_global_scale", None)
            plain.get_submodule(name).register_forward_pre_hook(
                lambda _, x, how=how: round_inputs(x[0].float(), *how).to(x[0].dtype)
            )
    # An input on the border between two levels may go either way.
    bound = 0.02 if rounds_inputs else 1e-4
    if model.dtype == torch.bfloat16:
        bound = 0.25 if rounds_inputs else 0.02
    assert distance(found, outputs(plain, inputs)) < bound
    return found
