"""llama.cpp splits text into the ids that the checkpoint's own tokenizer gives."""

import io
import json
import shutil

import llama_cpp
import pytest
import sentencepiece
import transformers
from generated import (
    CHAT_TEMPLATE,
    END,
    TEXT,
    byte_level_tokenizer,
    save_tokenizer,
    write_checkpoint,
)
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers, processors
from transformers.convert_slow_tokenizer import TikTokenConverter, generate_merges

WORDS = pre_tokenizers.ByteLevel(add_prefix_space=False)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = "|".join(
    [
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+",
        rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*",
        r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def split_by(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, to_bytes])


SPLITTERS = {
    "gpt-2": (WORDS, False),
    "smollm": (pre_tokenizers.Sequence([pre_tokenizers.Digits(True), WORDS]), False),
    "llama-bpe": (split_by(TikTokenConverter().pattern), True),
    "smaug-bpe": (split_by(TikTokenConverter().pattern), False),
    "qwen2": (transformers.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer, False),
    "tekken": (split_by(TEKKEN), True),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("saved"), num_hidden_layers=1)


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


@pytest.fixture
def convert(bitlathe, folder):
    def run(warning=None):
        out = folder.with_name("out.gguf")
        warnings = bitlathe("quantize", folder, "-o", out)["warnings"]
        assert [warning in text for text in warnings] == ([True] if warning else [])
        return out

    return run


def assert_same_ids(folder, model, text=TEXT):
    expected = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert llama_cpp.token_ids(model, text) == expected


def edit_json(path, edit):
    contents = json.loads(path.read_text())
    edit(contents)
    path.write_text(json.dumps(contents))


@pytest.mark.parametrize("name", SPLITTERS)
def test_byte_level_tokenizers(folder, convert, name):
    splitter, ignore_merges = SPLITTERS[name]
    save_tokenizer(folder, byte_level_tokenizer(splitter, ignore_merges=ignore_merges))
    model = convert()
    assert llama_cpp.metadata(model)["tokenizer.ggml.pre"] == name
    assert_same_ids(folder, model)


def test_merges_written_as_strings(folder, convert):
    def join(tokenizer):
        tokenizer["model"]["merges"] = [" ".join(pair) for pair in tokenizer["model"]["merges"]]

    expected = convert().read_bytes()
    edit_json(folder / "tokenizer.json", join)
    assert convert().read_bytes() == expected


def test_vocab_and_merges_from_windows(bitlathe, folder, convert):
    expected = convert().read_bytes()
    tokenizer = byte_level_tokenizer()
    save_tokenizer(folder, tokenizer, tokenizer_class="GPT2Tokenizer")
    (folder / "tokenizer.json").unlink()
    tokenizer.model.save(str(folder))
    merges = folder / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b"\r\n"))
    assert convert().read_bytes() == expected
    for contents, words in ((b"no such", "one tokenizer's"), (b"\xe9 a", "not UTF-8")):
        merges.write_bytes(contents)
        assert words in bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")


def test_added_and_special_tokens(folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<begin>", "<stop>", "<pad>"])
    tokenizer.add_tokens(["<think>", "<|tool|>", "très bien"])
    start = processors.TemplateProcessing("<begin> $A", special_tokens=[("<begin>", 512)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), start])
    padding = {"__type": "AddedToken", "content": "<pad>"}
    save_tokenizer(folder, tokenizer, bos_token="<begin>", pad_token=padding)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 513]}))
    model = convert()
    assert_same_ids(folder, model, f"<think>c'est très bien<|tool|> then<stop>{END}")

    keys = {k.removeprefix("tokenizer.ggml."): v for k, v in llama_cpp.metadata(model).items()}
    ids = [keys[f"{role}_token_id"] for role in ("bos", "eos", "eot", "padding")]
    assert ids == [512, 0, 513, 514]
    assert keys["token_type"][511:519] == [1, 3, 3, 3, 4, 3, 4, 5]
    assert keys["tokens"][518:] == [f"[PAD{number}]" for number in range(518, 544)]


def test_added_tokens_that_llama_cpp_cannot_honour(folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([f"<extra{number}>" for number in range(40)])
    save_tokenizer(folder, tokenizer)
    convert(warning='"<extra32>"')
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken("<mask>", lstrip=True)])
    save_tokenizer(folder, tokenizer)
    convert(warning='"<mask>"')


@pytest.fixture
def pieces(folder):
    """Gives the checkpoint a tokenizer.model like Llama 2's, and no tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": True}))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_sentencepiece_model(pieces, convert):
    assert llama_cpp.token_ids(convert(), TEXT) == pieces.encode(TEXT, add_bos=True)


@pytest.mark.parametrize("form", ["metaspace", "normalizer", "no prefix"])
def test_sentencepiece_in_tokenizer_json(folder, pieces, convert, form):
    vocab = {pieces.id_to_piece(number): number for number in range(len(pieces))}
    scores = {piece: pieces.get_score(number) for piece, number in vocab.items()}
    options = {"add_prefix_space": form != "no prefix", "add_bos_token": True}
    loaded = transformers.LlamaTokenizer(vocab, generate_merges(vocab, scores), **options)
    tokenizer = loaded.backend_tokenizer
    if form == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    (folder / "tokenizer.model").unlink()
    save_tokenizer(folder, tokenizer, bos_token="<s>", eos_token="</s>")
    model = convert()
    assert_same_ids(folder, model)
    assert llama_cpp.metadata(model)["tokenizer.ggml.token_type"][:4] == [2, 3, 3, 6]


def test_a_sentencepiece_model_cut_short(bitlathe, folder, pieces):
    (folder / "tokenizer.model").write_bytes(pieces.serialized_model_proto()[:2000])
    assert "SentencePiece" in bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")


def test_chat_templates(folder, convert):
    def templates():
        return {k: v for k, v in llama_cpp.metadata(convert()).items() if "chat_template" in k}

    assert templates() == {"tokenizer.chat_template": CHAT_TEMPLATE}
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    save_tokenizer(folder, byte_level_tokenizer(), chat_template=named)
    assert templates() == {
        "tokenizer.chat_template": "plain",
        "tokenizer.chat_template.tool_use": "tools",
        "tokenizer.chat_templates": ["tool_use"],
    }
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    assert templates() == {"tokenizer.chat_template": "one\ntwo"}
    (folder / "chat_template.jinja").unlink()
    save_tokenizer(folder, byte_level_tokenizer(), chat_template=None)
    assert templates() == {}
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "old"}))
    assert templates() == {"tokenizer.chat_template": "old"}


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: t["model"].update(type="Unigram"), "Unigram"),
        (lambda t: t["model"].update(merges=[["a"]]), "model.merges[0]"),
        (lambda t: t["model"]["merges"].append(["no", "such"]), "is not a token"),
        (lambda t: t["model"]["vocab"].update(twin=5), "another token has that id"),
        (lambda t: t["model"].update(ignore_merges=True), "convert_hf_to_gguf.py"),
        (lambda t: t.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda t: t.update(pre_tokenizer={"type": "Whitespace"}), "Whitespace"),
        (lambda t: t["pre_tokenizer"].update(use_regex=False), "does not split text as"),
        (lambda t: t["pre_tokenizer"].update(add_prefix_space=True), "add_prefix_space"),
        (lambda t: t["added_tokens"].append({"id": 530, "content": "a"}), "only one"),
    ],
)
def test_a_tokenizer_that_llama_cpp_would_get_wrong(bitlathe, folder, edit, words):
    edit_json(folder / "tokenizer.json", edit)
    assert words in bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")
