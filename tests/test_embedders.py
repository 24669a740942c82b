"""Embedders and rerankers give in llama.cpp what sentence-transformers and transformers give."""

import json
import shutil

import llama_cpp
import numpy as np
import pytest
import torch
import transformers
from family_case import change_config, change_weights, disturb
from generated import END, TEXT, byte_level_tokenizer, unigram_tokenizer, word_piece_tokenizer
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import processors

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 96, "max_position_embeddings": 512, "vocab_size": 544}
QUERY, DOCUMENT = "Who counted the wheel's turns?", TEXT[:170]
SCORER = transformers.AutoModelForSequenceClassification
# llama.cpp's GELU is the tanh form, looked up in a table of f16.
TOLERANCE = {"bert": 2e-3, "xlm-roberta": 2e-3, "roberta": 2e-3, "qwen3": 2e-5, "llama": 2e-5}


def tokenizer_for(family, appends=False):
    if family in ("bert", "xlm-roberta"):
        return word_piece_tokenizer() if family == "bert" else unigram_tokenizer()
    tokenizer = byte_level_tokenizer()
    if family == "roberta":
        model = json.loads(tokenizer.to_str())["model"]
        return transformers.RobertaTokenizer(model["vocab"], [tuple(m) for m in model["merges"]])
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes", "no"])
    if appends:
        last = [(END, 0)]
        tokenizer.post_processor = processors.TemplateProcessing(f"$A {END}", special_tokens=last)
    options = {"eos_token": "<|im_end|>", "pad_token": END}
    return transformers.TokenizersBackend(tokenizer_object=tokenizer, **options)


def write(folder, family, auto_class=transformers.AutoModel, appends=False, **settings):
    tokenizer = tokenizer_for(family, appends)
    if family in ("qwen3", "llama"):
        settings |= {"num_key_value_heads": 2, "head_dim": 16}
    settings["pad_token_id"] = tokenizer.pad_token_id
    if family == "roberta":
        settings |= {"max_position_embeddings": 1024}
    torch.manual_seed(0)
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, **SIZES | settings))
    disturb(model)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def add_modules(folder, **configs):
    """As sentence-transformers saves them: the model, then a module of each class named."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for name, config in configs.items():
        path = f"{len(modules)}_{name}"
        package = "cross_encoder.modules" if name == "LogitScore" else "models"
        modules.append({"path": path, "type": f"sentence_transformers.{package}.{name}"})
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(config))
    modules = [module | {"idx": i, "name": str(i)} for i, module in enumerate(modules)]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.fixture
def convert(bitlathe, tmp_path):
    def run(source, *warnings, scheme="f32", flags=()):
        out = tmp_path / f"{scheme}.gguf"
        said = bitlathe("quantize", source, "-o", out, "--scheme", scheme, *flags)["warnings"]
        assert len(said) == len(warnings), said
        assert all(any(part in text for text in said) for part in warnings), said
        return out

    return run


@pytest.fixture(scope="module")
def saved_bert(tmp_path_factory):
    return write(tmp_path_factory.mktemp("saved"), "bert")


@pytest.fixture
def bert(saved_bert, tmp_path):
    return shutil.copytree(saved_bert, tmp_path / "model")


def error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def unit(vector):
    return vector / np.linalg.norm(vector)


def pair_ids(model, query, document):
    """What llama-server's /rerank runs."""
    keys = llama_cpp.metadata(model)
    if template := keys.get("tokenizer.chat_template.rerank"):
        return llama_cpp.token_ids(model, template.format(query=query, document=document))
    separator = [keys["tokenizer.ggml.seperator_token_id"]] * keys["tokenizer.ggml.add_sep_token"]
    return llama_cpp.token_ids(model, query) + separator + llama_cpp.token_ids(model, document)[1:]


@pytest.mark.parametrize(
    ("family", "pooling", "settings"),
    [
        ("bert", {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, {}),
        ("xlm-roberta", {"pooling_mode": "cls"}, {"type_vocab_size": 1}),
        ("roberta", {"pooling_mode": ["mean"]}, {}),
        ("qwen3", {"pooling_mode_lasttoken": True}, {"appends": True}),
        ("qwen3", {"pooling_mode": "mean"}, {"is_causal": False}),
        ("llama", {"pooling_mode": "mean"}, {"is_causal": False}),
    ],
)
def test_an_embedder(convert, tmp_path, family, pooling, settings):
    folder = write(tmp_path / "model", family, **settings)
    add_modules(folder, Pooling=pooling | {"word_embedding_dimension": 64})
    if family == "qwen3":
        # As Qwen publishes them, with no head.
        change_config(folder, lambda config: config.update(architectures=["Qwen3ForCausalLM"]))
    expected = SentenceTransformer(str(folder)).encode(TEXT)
    for scheme, limit in (("f32", TOLERANCE[family]), ("q8_0", 0.05), ("q4_k_m", 0.4)):
        assert error(llama_cpp.embeddings(convert(folder, scheme=scheme), TEXT), expected) < limit

    if family in ("qwen3", "llama"):
        (tmp_path / "text.txt").write_text(TEXT * 8)
        flags = ("--calibration", tmp_path / "text.txt", "--tokens", 512)
        model = convert(folder, scheme="q4_k_m", flags=flags)
        assert error(llama_cpp.embeddings(model, TEXT), expected) < 0.4


def test_a_pretrained_bert_with_old_names_is_pooled_by_the_mean(convert, tmp_path):
    folder = write(tmp_path / "model", "bert", transformers.AutoModelForPreTraining)
    expected = SentenceTransformer(str(folder)).encode(TEXT)

    def old(name):
        return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    change_weights(folder, lambda tensors: {old(name): it for name, it in tensors.items()})
    assert error(llama_cpp.embeddings(convert(folder, "the mean"), TEXT), expected) < 2e-3


def test_an_encoder_is_not_calibrated(bitlathe, bert):
    (bert / "text.txt").write_text(TEXT * 8)
    flags = ("-o", bert / "out.gguf", "--calibration", bert / "text.txt")
    assert "encoder" in bitlathe.fails("quantize", bert, *flags)
    assert not list(bert.glob("*.gguf*"))


@pytest.mark.parametrize(
    ("family", "labels", "warnings"),
    [("bert", 1, ["token type"]), ("bert", 2, ["token type"]), ("xlm-roberta", 3, [])],
)
@torch.no_grad()
def test_a_cross_encoder(convert, tmp_path, family, labels, warnings):
    folder = write(tmp_path / "model", family, SCORER, num_labels=labels)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(QUERY, DOCUMENT).input_ids
    expected = SCORER.from_pretrained(folder)(torch.tensor([ids])).logits[0].numpy()
    for scheme, limit in (("f32", 3e-3), ("q8_0", 0.05), ("q4_k_m", 0.4)):
        model = convert(folder, *warnings, scheme=scheme)
        np.testing.assert_allclose(llama_cpp.embeddings(model, ids), expected, atol=limit)
    assert pair_ids(model, QUERY, DOCUMENT) == ids


QWEN_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content }}\n"
    '<Query>: {{ (messages | selectattr("role", "eq", "query") | first).content }}\n'
    '<Document>: {{ (messages | selectattr("role", "eq", "document") | first).content }}'
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n\n"
)


@pytest.mark.parametrize(("tied", "no"), [(True, True), (False, True), (False, False)])
def test_a_qwen3_reranker(convert, tmp_path, tied, no):
    causal = transformers.AutoModelForCausalLM
    folder = write(tmp_path / "model", "qwen3", causal, tie_word_embeddings=tied)
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE)
    saved = CrossEncoder(str(folder), prompts={"query": "Find mills"}, default_prompt_name="query")
    if not no:
        saved[1].false_token_id = None
    saved.save_pretrained(str(folder), create_model_card=False)
    expected = CrossEncoder(str(folder)).predict([(QUERY, DOCUMENT)], activation_fn=torch.sigmoid)[
        0
    ]
    for scheme, limit in (("f32", 1e-5), ("q4_k_m", 0.15)):
        model = convert(folder, scheme=scheme)
        score = llama_cpp.embeddings(model, pair_ids(model, QUERY, DOCUMENT))[0]
        assert score == pytest.approx(expected, abs=limit)


@torch.no_grad()
def test_a_qwen3_reranker_known_only_by_name(convert, tmp_path):
    causal = transformers.AutoModelForCausalLM
    folder = write(tmp_path / "model", "qwen3", causal)
    (folder / "README.md").write_text("---\npipeline_tag: text-ranking\n---\n")
    assert "qwen3.pooling_type" not in llama_cpp.metadata(convert(folder, "plain language model"))

    folder = folder.rename(tmp_path / "Qwen3-Reranker-tiny")
    model = convert(folder)
    ids = pair_ids(model, QUERY, DOCUMENT)
    answers = tokenizer_for("qwen3").convert_tokens_to_ids(["yes", "no"])
    expected = causal.from_pretrained(folder)(torch.tensor([ids])).logits[0, -1, answers].softmax(0)
    np.testing.assert_allclose(llama_cpp.embeddings(model, ids), expected, atol=1e-5)


@pytest.mark.parametrize("labels", [1, 3])
@torch.no_grad()
def test_a_qwen3_classifier(convert, tmp_path, labels):
    folder = write(tmp_path / "model", "qwen3", SCORER, num_labels=labels)
    convert(folder, "no prompt")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/rerank.jinja").write_text("{query}|{document}")
    model = convert(folder)
    ids = pair_ids(model, QUERY, DOCUMENT)
    assert ids == tokenizer_for("qwen3")(f"{QUERY}|{DOCUMENT}").input_ids
    logits = SCORER.from_pretrained(folder)(torch.tensor([ids])).logits[0]
    expected = logits.sigmoid() if labels == 1 else logits.softmax(0)
    np.testing.assert_allclose(llama_cpp.embeddings(model, ids)[:labels], expected, atol=1e-5)


def test_a_score_that_the_family_has_no_head_for(convert, tmp_path):
    folder = write(tmp_path / "model", "llama", transformers.AutoModelForCausalLM)
    add_modules(folder, LogitScore={"true_token_id": 5})
    convert(folder, "LogitScore")


def test_what_sentence_transformers_does_besides_is_named(convert, bert):
    add_modules(bert, Pooling={"pooling_mode": "mean", "include_prompt": False}, Normalize={})
    settings = {"prompts": {"query": "query: ", "document": ""}, "truncate_dim": 32}
    (bert / "config_sentence_transformers.json").write_text(json.dumps(settings))
    convert(bert, '"query" is "query: "', "include_prompt", "first 32 values")


@pytest.mark.parametrize(
    ("modules", "config", "words"),
    [
        ({"Pooling": {}, "Dense": {}}, {}, "models.Dense"),
        ({"SpladePooling": {}}, {}, "SpladePooling"),
        ({"Pooling": {"pooling_mode": "max"}}, {}, '"max"'),
        ({"Pooling": {"pooling_mode": ["cls", "mean"]}}, {}, "just one way"),
        ({"Pooling": {"pooling_mode_weightedmean_tokens": True}}, {}, "weightedmean"),
        ({}, {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({}, {"hidden_act": "relu"}, "hidden_act"),
        ({}, {"is_decoder": True}, "is_decoder"),
        ({}, {"architectures": ["ForSequenceClassification"], "id2label": {"4": "a"}}, "from 0"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused_before_weights(
    bitlathe, bert, modules, config, words
):
    add_modules(bert, **modules)
    change_config(bert, lambda old: old.update(config))
    (bert / "model.safetensors").unlink()
    assert words in bitlathe.fails("quantize", bert, "-o", bert / "out.gguf")


def test_a_module_whose_folder_is_missing(bitlathe, bert):
    add_modules(bert, Pooling={})
    shutil.rmtree(bert / "1_Pooling")
    assert "1_Pooling" in bitlathe.fails("quantize", bert, "-o", bert / "out.gguf")


PASSAGES = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Berlin is well known for its museums.",
    *TEXT.splitlines()[2:],
]


@pytest.mark.models
def test_all_minilm_matches_sentence_transformers(convert):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    expected = SentenceTransformer(name).encode(PASSAGES)
    for scheme, least in (("f32", 0.99999), ("q8_0", 0.999), ("q4_k_m", 0.98)):
        model = convert(f"hf://{name}", scheme=scheme)
        vectors = np.stack([unit(llama_cpp.embeddings(model, text)) for text in PASSAGES])
        assert (vectors * expected).sum(axis=1).min() > least
    assert llama_cpp.metadata(model)["general.license"] == "apache-2.0"


@pytest.mark.models
@torch.no_grad()
def test_ms_marco_matches_transformers_without_token_types(convert):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    scorer, tokenizer = (
        SCORER.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    pairs = [tokenizer(query, passage).input_ids for passage in PASSAGES[:4]]
    expected = [scorer(torch.tensor([ids])).logits.item() for ids in pairs]
    for scheme, limit in (("f32", 0.02), ("q8_0", 0.2), ("q4_k_m", 1)):
        model = convert(f"hf://{name}", "token type", scheme=scheme)
        scores = [llama_cpp.embeddings(model, ids)[0] for ids in pairs]
        assert scores == pytest.approx(expected, abs=limit)
    assert pair_ids(model, query, PASSAGES[0]) == pairs[0]
