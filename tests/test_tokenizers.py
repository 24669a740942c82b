"""llama.cpp splits text into the ids that the checkpoint's own tokenizer gives."""

import base64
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
    train_sentencepiece,
    unigram_model,
    unigram_tokenizer,
    word_piece_tokenizer,
    write_checkpoint,
)
from published_splitters import SPLITTERS, TEKKEN
from tokenizers import AddedToken, Tokenizer, models, normalizers, processors
from transformers.convert_slow_tokenizer import bytes_to_unicode, generate_merges

AWKWARD = TEXT + (
    "  two  spaces \t\n \n\n\n a\u00a0b\u3000c \uff21\uff22\uff11\uff12 ½ x² 1234567 3.14159\n"
    "don\u2019t DON'T\r\r\n हिन्दी में ภาษาไทย العربية، 한국어 ひらがなカタカナ漢字\uff01\n"
    "👩\u200d👧 🇫🇷 \U0001d54f\x01\x7f İstanbul ﬁn\n"
    "a//b/\n/c (x)[y]{z} ##ing $$$ ... <b> @#%^&*~`|\\ snake_case ABCdef end.   "
)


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


def assert_same_ids(folder, model, text=AWKWARD):
    expected = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert llama_cpp.token_ids(model, text) == expected


def with_merges(tokenizer, is_kept):
    contents = json.loads(tokenizer.to_str())
    contents["model"]["merges"] = list(filter(is_kept, contents["model"]["merges"]))
    return Tokenizer.from_str(json.dumps(contents))


def keys_of(model):
    return {k.removeprefix("tokenizer.ggml."): v for k, v in llama_cpp.metadata(model).items()}


def edit_json(path, edit):
    contents = json.loads(path.read_text())
    edit(contents)
    path.write_text(json.dumps(contents))


@pytest.mark.parametrize("name", SPLITTERS)
def test_byte_level_tokenizers(folder, convert, name):
    splitter, ignore_merges, known_as = SPLITTERS[name]
    tokenizer = byte_level_tokenizer(splitter, ignore_merges=ignore_merges)
    if name == "DeepSeek LLM":
        # llama.cpp does not split its digits, and relies on there being no merges of them.
        tokenizer = with_merges(tokenizer, lambda merge: not "".join(merge).isdigit())
    save_tokenizer(folder, tokenizer)
    model = convert()
    assert llama_cpp.metadata(model)["tokenizer.ggml.pre"] == known_as
    assert_same_ids(folder, model)


def test_a_token_that_only_ignore_merges_reaches(bitlathe, folder, convert):
    def save(splitter):
        tokenizer = byte_level_tokenizer(SPLITTERS[splitter][0], ignore_merges=True)
        save_tokenizer(folder, with_merges(tokenizer, lambda merge: "".join(merge) != "Ġthe"))

    save("gpt-oss")
    assert_same_ids(folder, convert())
    save("GPT-2")
    assert "ignore_merges" in bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")


def test_tekken_json(folder, convert):
    specials = ["<unk>", "<s>", "</s>", "[INST]"]
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    known = byte_level_tokenizer().get_vocab()
    tokens = [token for token in sorted(known, key=known.get) if token != END]
    entries = [base64.b64encode(bytes(byte_of[c] for c in token)).decode() for token in tokens]
    sizes = {"default_num_special_tokens": 4, "default_vocab_size": 504}
    tekken = {"config": sizes | {"pattern": TEKKEN}, "vocab": [{"token_bytes": e} for e in entries]}

    vocab = {token: number for number, token in enumerate(specials + tokens[:500])}
    ranks = {token: -number for token, number in vocab.items()}
    expected = Tokenizer(models.BPE(vocab, generate_merges(vocab, ranks), ignore_merges=True))
    expected.pre_tokenizer = SPLITTERS["Mistral 3, Nemotron-H"][0]
    expected.add_special_tokens(specials)
    (folder / "tekken.json").write_text(json.dumps(tekken))
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>"}')
    text = f"[INST]{AWKWARD}"
    assert llama_cpp.token_ids(convert(), text) == [1, *expected.encode(text).ids]

    save_tokenizer(folder, byte_level_tokenizer(SPLITTERS["Llama 3"][0], ignore_merges=True))
    convert(warning="fix_mistral_regex")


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

    keys = keys_of(model)
    ids = [keys[f"{role}_token_id"] for role in ("bos", "eos", "eot", "padding")]
    assert ids == [512, 0, 513, 514]
    assert keys["token_type"][511:519] == [1, 3, 3, 3, 4, 3, 4, 5]
    assert keys["tokens"][518:] == [f"[PAD{number}]" for number in range(518, 544)]


def test_markers_in_full_width_bars_are_control_tokens(folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<\uff5cUser\uff5c>", "<\uff5ctool▁sep\uff5c>"])
    save_tokenizer(folder, tokenizer)
    model = convert()
    assert keys_of(model)["token_type"][512:514] == [3, 3]
    assert_same_ids(folder, model, "a<\uff5cUser\uff5c> b<\uff5ctool▁sep\uff5c>c")


def test_more_stop_tokens_than_keys(folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|user|>", "<|im_end|>", "<|observation|>", "<|last|>"])
    save_tokenizer(folder, tokenizer)
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 512, 513, 514, 515]}')
    keys = keys_of(convert(warning='"<|last|>"'))
    assert (keys["eot_token_id"], keys["eom_token_id"]) == (512, 514)


def test_glm_stops_where_the_next_turn_opens(folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["[gMASK]", "<sop>", "<|observation|>", "<|user|>"])
    save_tokenizer(folder, tokenizer, bos_token=None)
    edit_json(folder / "config.json", lambda config: config.update(bos_token_id=None))
    model = convert()
    assert_same_ids(folder, model, "[gMASK]<sop><|user|>\nthe cat")
    keys = keys_of(model)
    assert [keys[f"{role}_token_id"] for role in ("bos", "eos", "eot", "eom")] == [512, 0, 515, 514]


def test_an_appended_token_that_is_not_the_eos(folder, convert):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<stop>"])
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=[(END, 0)])
    save_tokenizer(folder, tokenizer, eos_token="<stop>")
    model = convert()
    assert_same_ids(folder, model)
    assert keys_of(model)["eot_token_id"] == 512


def test_settings_beside_the_tokenizer(folder, convert):
    assert keys_of(convert())["clean_spaces"] is False
    save_tokenizer(folder, byte_level_tokenizer(), clean_up_tokenization_spaces=True)
    assert keys_of(convert())["clean_spaces"] is True
    save_tokenizer(folder, byte_level_tokenizer(), add_prefix_space=True)
    convert(warning="add_prefix_space")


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
    model = train_sentencepiece(
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(model)
    settings = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": True}))
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def test_sentencepiece_model(pieces, convert):
    assert llama_cpp.token_ids(convert(), AWKWARD) == pieces.encode(AWKWARD, add_bos=True)


def vocab_and_merges(pieces, renamed=None):
    texts = [pieces.id_to_piece(number) for number in range(len(pieces))]
    vocab = {(renamed or {}).get(text, text): number for number, text in enumerate(texts)}
    scores = {piece: pieces.get_score(number) for piece, number in vocab.items()}
    return vocab, generate_merges(vocab, scores)


@pytest.mark.parametrize("form", ["metaspace", "normalizer", "no prefix"])
def test_sentencepiece_in_tokenizer_json(folder, pieces, convert, form):
    options = {"add_prefix_space": form != "no prefix", "add_bos_token": True}
    loaded = transformers.LlamaTokenizer(*vocab_and_merges(pieces), **options)
    tokenizer = loaded.backend_tokenizer
    if form == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    (folder / "tokenizer.model").unlink()
    save_tokenizer(folder, tokenizer, bos_token="<s>", eos_token="</s>")
    model = convert()
    assert_same_ids(folder, model)
    assert llama_cpp.metadata(model)["tokenizer.ggml.token_type"][:4] == [2, 3, 3, 6]


def test_add_prefix_space_comes_before_a_llama_tokenizers_steps(folder, pieces, convert):
    (folder / "tokenizer.model").unlink()
    transformers.LlamaTokenizer(*vocab_and_merges(pieces)).save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", lambda it: it.update(add_prefix_space=False))
    assert_same_ids(folder, convert())


@pytest.mark.parametrize(("turn", "kind"), [("<end_of_turn>", "llama"), ("<turn|>", "gemma4")])
def test_gemmas_tokenizers(folder, pieces, convert, turn, kind):
    vocab, merges = vocab_and_merges(pieces, {"<s>": "<bos>", "</s>": "<eos>"})
    runs = ["\n", "\n\n", "▁▁", "▁▁▁"]
    for run in runs:
        vocab.setdefault(run, len(vocab))
    merges += [pair for pair in [("\n", "\n"), ("▁", "▁"), ("▁▁", "▁")] if pair not in merges]
    tokenizer = transformers.GemmaTokenizer(vocab, merges, add_bos_token=True)
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    tokenizer.add_tokens([turn, "<|tool_call>"], special_tokens=True)
    (folder / "tokenizer.model").unlink()
    tokenizer.save_pretrained(folder)
    model = convert()
    assert_same_ids(folder, model, f"{AWKWARD}{turn}\nuser <|tool_call> a")
    keys = keys_of(model)
    assert keys["model"] == kind
    # llama.cpp shows the second in a reply, so that tool calls can be parsed.
    assert [keys["token_type"][keys["tokens"].index(t)] for t in (turn, "<|tool_call>")] == [3, 4]


def test_phi3s_tokens_swallow_whitespace_whatever_the_folders_name(bitlathe, folder, pieces):
    tokenizer = transformers.LlamaTokenizer(*vocab_and_merges(pieces)).backend_tokenizer
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    (folder / "tokenizer.model").unlink()
    for strips, name in ((True, "tuned"), (False, "tiny-Phi-3")):
        folder = folder.rename(folder.with_name(name))
        added = [AddedToken(t, rstrip=strips, normalized=False) for t in ("<|user|>", "<|end|>")]
        own = Tokenizer.from_str(tokenizer.to_str())
        own.add_special_tokens([END, *added])
        save_tokenizer(folder, own, bos_token="<s>")
        assert not bitlathe("quantize", folder, "-o", folder / "out.gguf")["warnings"]
        assert_same_ids(folder, folder / "out.gguf", f"<|user|>\n the cat<|end|> \n{END} mill")


def test_byte_fallback_needs_its_tokens(bitlathe, folder, pieces):
    loaded = transformers.LlamaTokenizer(*vocab_and_merges(pieces, {"<0x0A>": "<gone>"}))
    loaded.save_pretrained(folder)
    assert "<0x0A>" in bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")


def use_only(folder, tokenizer):
    for path in folder.glob("tokenizer*"):
        path.unlink()
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize(
    "options", [{}, {"do_lower_case": False}, {"do_lower_case": True, "strip_accents": False}]
)
def test_word_piece(folder, convert, options):
    tokenizer = word_piece_tokenizer(**options)
    use_only(folder, tokenizer)
    model = convert()
    # In llama.cpp, its lower case has no combining dot.
    text = AWKWARD.replace("İ", "I")
    assert_same_ids(folder, model, f"{text}[MASK] lazy")

    expected = keys_of(model)
    vocab = tokenizer.get_vocab()
    (folder / "vocab.txt").write_text("".join(f"{t}\n" for t in sorted(vocab, key=vocab.get)))
    (folder / "tokenizer.json").unlink()
    keys = keys_of(convert())
    assert {key for key in expected if keys[key] != expected[key]} <= {"token_type"}
    assert llama_cpp.token_ids(model, text) == tokenizer(text).input_ids


def test_unigram(folder, convert):
    tokenizer = unigram_tokenizer()
    use_only(folder, tokenizer)
    text = f"{AWKWARD}<mask> the end"
    assert_same_ids(folder, convert(), text)
    (folder / "tokenizer.json").unlink()
    (folder / "sentencepiece.bpe.model").write_bytes(unigram_model())
    assert llama_cpp.token_ids(convert(), text) == tokenizer(text).input_ids


def test_unigram_without_a_character_map(folder, convert):
    use_only(folder, unigram_tokenizer())
    edit_json(folder / "tokenizer.json", lambda tokenizer: tokenizer.update(normalizer=None))
    expected = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    assert llama_cpp.token_ids(convert(), TEXT) == expected


@pytest.mark.parametrize(
    ("make", "edit", "words"),
    [
        (word_piece_tokenizer, lambda t: t.update(pre_tokenizer=None), "as BERT does"),
        (word_piece_tokenizer, lambda t: t.update(normalizer={"type": "NFKD"}), "NFKD"),
        (unigram_tokenizer, lambda t: t.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (
            unigram_tokenizer,
            lambda t: t["normalizer"].update(precompiled_charsmap="AAA"),
            "damaged",
        ),
        (unigram_tokenizer, lambda t: t["model"].update(unk_id=9999), "unk_id"),
    ],
)
def test_an_encoders_tokenizer_that_llama_cpp_would_get_wrong(bitlathe, folder, make, edit, words):
    use_only(folder, make())
    edit_json(folder / "tokenizer.json", edit)
    assert words in bitlathe.fails("quantize", folder, "-o", folder / "out.gguf")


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
        (lambda t: t["model"].update(type="WordLevel"), "convert_hf_to_gguf.py"),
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
