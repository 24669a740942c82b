"""Sampling defaults, the model card and the size label reach the GGUF file."""

import json
import shutil

import gguf
import llama_cpp
import pytest
from generated import write_checkpoint

CARD = """\ufeff---
license: other  # see the link
license_name: "the \\"mill\\" licence"
license_link: https://example.com/licence#terms
base_model:
- org/first
-   'https://huggingface.co/other/second'
- /home/someone/runs/third
datasets: org/grain
language: [en, "fr"]
tags:
  - quantized
pipeline_tag: text-generation
model-index:
- name: nested
  license: not this one
---
license: nor this
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("saved"), num_hidden_layers=1)


@pytest.fixture
def convert(bitlathe, saved, tmp_path):
    """Adds a file to a checkpoint, and gives the general.* keys and the warnings."""

    def run(name, contents):
        folder = shutil.copytree(saved, tmp_path / "model", dirs_exist_ok=True)
        (folder / name).write_bytes(contents)
        warnings = bitlathe("quantize", folder, "-o", tmp_path / "out.gguf")["warnings"]
        keys = llama_cpp.metadata(tmp_path / "out.gguf")
        return {key.removeprefix("general."): value for key, value in keys.items()}, warnings

    return run


def starting(keys, start):
    return {key.removeprefix(start): value for key, value in keys.items() if key.startswith(start)}


def test_sampling_defaults(convert):
    def sampling(**settings):
        keys, warnings = convert("generation_config.json", json.dumps(settings).encode())
        return starting(keys, "sampling."), keys.get("tokenizer.ggml.suppress_tokens"), warnings

    usual = {"temperature": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0, "repetition_penalty": 1.25}
    expected = {"temp": 0.5, "top_k": 20, "top_p": 0.75, "min_p": 0, "penalty_repeat": 1.25}
    assert sampling(**usual, num_beams=1, suppress_tokens=[7, 9]) == (expected, [7, 9], [])
    assert sampling(do_sample=False, temperature=0.5) == ({"temp": 0}, None, [])
    keys, _, (warning,) = sampling(top_p="high", presence_penalty=1.5, bad_words_ids=[[3]])
    assert not keys and warning.endswith("top_p, presence_penalty, bad_words_ids")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_model_card(convert, newline):
    keys, warnings = convert("README.md", CARD.replace("\n", newline).encode())
    assert not warnings
    assert starting(keys, "license") == {
        "": "other",
        ".name": 'the "mill" licence',
        ".link": "https://example.com/licence#terms",
    }
    assert starting(keys, "base_model.") == {
        "count": 3,
        "0.name": "first",
        "0.organization": "org",
        "0.repo_url": "https://huggingface.co/org/first",
        "1.name": "second",
        "1.organization": "other",
        "1.repo_url": "https://huggingface.co/other/second",
        "2.name": "third",
    }
    assert keys["dataset.0.repo_url"] == "https://huggingface.co/datasets/org/grain"
    assert (keys["languages"], keys["tags"]) == (["en", "fr"], ["quantized", "text-generation"])


@pytest.mark.parametrize(
    "card",
    [b"", b"---", b"---\nlicense: mit\n", b"---\nlicense: \xff\n---", b"---\nlicense: {a: b}\n---"],
)
def test_a_card_that_says_nothing_clear_is_passed_over(convert, card):
    keys, warnings = convert("README.md", card)
    assert "license" not in keys and not warnings


@pytest.mark.parametrize("vocabulary", [544, 20_000])
def test_the_size_label(bitlathe, tmp_path, vocabulary):
    folder = write_checkpoint(tmp_path / "model", vocab_size=vocabulary)
    bitlathe("quantize", folder, "-o", tmp_path / "out.gguf", "--scheme", "f16")
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    count = sum(int(tensor.n_elements) for tensor in reader.tensors)
    assert reader.fields["general.size_label"].contents() == gguf.size_label(count, 0, 0, 0)
