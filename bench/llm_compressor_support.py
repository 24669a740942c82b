"""Runs llm-compressor, in its own environment: CHECKPOINT TOKENS.json METHOD GROUP OUTPUT."""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(source: str, tokens: str, method: str, group: str, output: str) -> None:
    is_tuned = method == "gptq-actorder-mse"
    # "weight" is the act-order that needs no g_idx, and so keeps vLLM's fastest kernels.
    tuning = {"actorder": "weight", "observer": "mse"} if is_tuned else {}
    weights = QuantizationArgs(num_bits=4, strategy="group", group_size=int(group), **tuning)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    settings = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    recipe = (
        [AWQModifier(), QuantizationModifier(**settings)]
        if method == "awq"
        else [GPTQModifier(**settings)]
    )
    # AWQ pins memory, which needs a GPU and changes no value.
    torch.Tensor.pin_memory = lambda tensor: tensor
    ids = json.loads(Path(tokens).read_text())
    # On a CPU without bfloat16 arithmetic, float32 is several times as fast.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(source),
        dataset=Dataset.from_dict(
            {"input_ids": ids, "attention_mask": [[1] * len(it) for it in ids]}
        ),
        recipe=recipe,
        max_seq_length=len(ids[0]),
        num_calibration_samples=len(ids),
    )
    model.to(torch.bfloat16).save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
