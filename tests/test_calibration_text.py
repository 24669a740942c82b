"""Which tokens a model is run on: files of each kind, several at once, and its own text.

The model here is a table of which token follows which, with an embedding column for each token. So
its imatrix counts the tokens that it was shown, and its perplexity tells their order.
"""

import gzip
import json
import os
from collections import Counter

import bitlathe as package
import gguf
import numpy as np
import pytest
import transformers
from generated import END, TEXT, byte_level_tokenizer, finish_gguf, llama_shapes

CHUNK, WIDTH = 64, 320
START, OPEN, CLOSE = "<|start|>", "<|open|>", "<|close|>"
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|open|>tools {{ tools | tojson }}<|close|>{% endif %}
{%- for message in messages %}
    {%- if message.role == 'assistant' and loop.first %}
        {{- raise_exception('the user must speak first') }}
    {%- endif %}
<|open|>{{ message.role }}
{{ message.content | trim }}
    {%- if 'reasoning_content' in message %}({{ message.reasoning_content }}){% endif %}
    {%- if 'tool_calls' in message %}
        {%- for call in message.tool_calls %}
{{ call.function.name }}({{ call.function.arguments | tojson }})
        {%- endfor %}
    {%- endif %}<|close|>
{% endfor %}
{%- if add_generation_prompt %}<|open|>assistant
{% endif %}"""
WITHOUT_SYSTEM = """{% for message in messages %}
{%- if message.role == 'system' %}{{ raise_exception('no system turn') }}{% endif -%}
<|open|>{{ message.content }}<|close|>{% endfor %}"""
ONLY_PARTS = """{% for message in messages %}<|open|>
{%- for part in message.content %}[{{ part.text }}]{% endfor %}<|close|>{% endfor %}"""

BPE = byte_level_tokenizer(size=300)
BPE.add_special_tokens([START, OPEN, CLOSE])
TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=BPE, bos_token=START, eos_token=CLOSE
)
TOKENS = TOKENIZER.convert_ids_to_tokens(range(len(TOKENIZER)))
BOS, EOS = TOKENIZER.bos_token_id, TOKENIZER.eos_token_id
# LOGITS[token] are those of the token after it.
LOGITS = np.random.default_rng(0).standard_normal((len(TOKENS), len(TOKENS)), np.float32)


def write_model(path, template=TEMPLATE, adds_bos=True, logits=LOGITS, chunk=CHUNK, pre="gpt-2"):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(chunk)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(32)
    writer.add_head_count(10)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-9)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(TOKENS)
    writer.add_token_types([3 if token in (END, START, OPEN, CLOSE) else 1 for token in TOKENS])
    writer.add_token_merges([" ".join(m) for m in json.loads(BPE.to_str())["model"]["merges"]])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(EOS)
    writer.add_add_bos_token(adds_bos)
    if template:
        writer.add_chat_template(template)
    sizes = {"width": WIDTH, "hidden": 32, "layers": 1, "heads": 10, "kv_heads": 1, "experts": 0}
    shapes = llama_shapes(**sizes, vocabulary=len(TOKENS), tied=False, fused=False)
    arrays = {name: np.full(shape, len(shape) == 1, np.float32) for name, shape in shapes.items()}
    arrays["token_embd.weight"] = np.eye(len(TOKENS), WIDTH, dtype=np.float32)
    arrays["output.weight"][:, : len(TOKENS)] = logits.T / WIDTH**0.5
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    finish_gguf(writer)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("table") / "model.gguf")


def words(seed, count=12):
    return " ".join(np.random.default_rng(seed).choice(TEXT.split(), count))


def ids(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def chat_ids(messages, template=TEMPLATE, **options):
    text = TOKENIZER.apply_chat_template(
        messages, chat_template=template, tokenize=False, **options
    )
    return [BOS, *ids(text.removeprefix(START))]


def packed(records, count, leading=(BOS,)):
    """Records end to end, in chunks that start with one BOS."""
    tokens, chunks = [token for record in records for token in record], []
    for _ in range(count):
        start = tokens[0] in leading
        end = start + CHUNK - len(leading)
        chunks.append([*leading, *tokens[start:end]])
        tokens = tokens[end:]
    return np.array(chunks)


def cut_as_llama_perplexity(text, count):
    chunks = np.reshape([BOS, *ids(text)][: count * CHUNK], (count, CHUNK))
    chunks[:, 0] = BOS
    return chunks


def perplexity(chunks):
    """Of the second half of each."""
    log_chances = LOGITS - np.log(np.exp(np.float64(LOGITS)).sum(axis=1, keepdims=True))
    return np.exp(-log_chances[chunks[:, CHUNK // 2 : -1], chunks[:, CHUNK // 2 + 1 :]].mean())


def jsonl(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


@pytest.fixture
def save(tmp_path):
    def run(content, name="data.jsonl"):
        content = jsonl(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return run


@pytest.fixture
def counted(bitlathe, tmp_path):
    """How often a model is shown each token, and the warnings."""

    def run(model, data, tokens):
        output = tmp_path / "imatrix.gguf"
        report = bitlathe("calibrate", model, "--data", data, "--tokens", tokens, "-o", output)
        sums = {tensor.name: tensor.data for tensor in gguf.GGUFReader(output).tensors}
        counts = np.rint(sums["blk.0.attn_q.weight.in_sum2"].ravel() / WIDTH)
        return +Counter(dict(enumerate(map(int, counts)))), " ".join(report["warnings"])

    return run


@pytest.fixture
def shows(bitlathe, counted):
    """Asserts that `data` gives these chunks, and returns the warnings."""

    def run(model, data, chunks):
        counts, warnings = counted(model, data, chunks.size)
        assert counts == Counter(chunks.ravel().tolist())
        report = bitlathe("compare", model, model, "--data", data, "--tokens", chunks.size)
        assert report["original_perplexity"] == pytest.approx(perplexity(chunks), rel=1e-4)
        return warnings

    return run


def test_plain_text_is_cut_as_llama_perplexity_cuts_it(shows, save, model):
    text = f"{words(0, 20)}{OPEN}{words(1, 20)}{CLOSE}\n{words(2, 100)}"
    chunks = cut_as_llama_perplexity(text, 6)
    assert EOS in chunks
    assert not shows(model, save(text, "text.txt"), chunks)
    assert not shows(model, save(START + text, "started.txt"), chunks)


TEXTS = [words(seed) for seed in range(20)]
RECORDS = [{"id": float("nan"), "text": text, "meta": {"note": '"}]\\'}} for text in TEXTS]
TEXT_FILES = {
    "data.jsonl": jsonl(RECORDS),
    "Windows 1.JSONL": "\ufeff" + jsonl(RECORDS, ensure_ascii=False).replace("\n", "\r\n\r\n"),
    "array.json": json.dumps(RECORDS, indent=2),
    "indented.ndjson": jsonl(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "misnamed.txt": jsonl(RECORDS),
    "gaps.jsonl": jsonl(item for record in RECORDS for item in ({"text": None}, record)),
    "started.jsonl": jsonl({"text": START + text} for text in TEXTS),
    "halves.jsonl": jsonl({"prompt": text[:9], "completion": text[9:]} for text in TEXTS),
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_each_text_starts_with_one_bos(shows, save, model, name):
    chunks = packed([[BOS, *ids(text)] for text in TEXTS], 8)
    assert not shows(model, save(TEXT_FILES[name], name), chunks)


def test_without_a_bos_each_text_ends_with_an_eos(shows, save, tmp_path):
    model = write_model(tmp_path / "m.gguf", adds_bos=False)
    shows(model, save(RECORDS), packed([[*ids(text), EOS] for text in TEXTS], 8, leading=()))


def turns(*roles_and_contents, keys=("role", "content")):
    pairs = zip(roles_and_contents[::2], roles_and_contents[1::2], strict=True)
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def share_gpt(*roles_and_contents):
    return turns(*roles_and_contents, keys=("from", "value"))


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


# Each gives a record from a system prompt, two lines of a request, and an answer.
CONVERSATIONS = {
    "messages": lambda s, a, b, c: {
        "text": "in another model's template",
        "messages": turns("system", s, "user", f"{a}\n\n{b}", "assistant", c),
    },
    "list": lambda s, a, b, c: turns("developer", s, "user", f"{a}\n\n{b}", "assistant", c),
    "parts": lambda s, a, b, c: {
        "messages": turns("system", parts(s), "user", parts(a, "", b), "assistant", parts(c))
    },
    "table": lambda s, a, b, c: {
        "tools": None,
        "messages": [
            turn | {"tool_calls": None, "reasoning_content": None}
            for turn in turns("system", s, "user", f"{a}\n\n{b}", "assistant", c)
        ],
    },
    "sharegpt": lambda s, a, b, c: {
        "system": s,
        "conversations": share_gpt("human", f"{a}\n\n{b}", "gpt", c),
    },
    "alpaca": lambda s, a, b, c: {"system": s, "instruction": a, "input": b, "output": c},
    "completion": lambda s, a, b, c: {
        "prompt": turns("system", s, "user", f"{a}\n\n{b}"),
        "completion": turns("assistant", c),
    },
}
SAID = [[words(4 * i + j, 3) for j in range(4)] for i in range(12)]
MESSAGES = [CONVERSATIONS["messages"](*said)["messages"] for said in SAID]


@pytest.mark.parametrize("form", CONVERSATIONS)
def test_conversations_are_those_of_apply_chat_template(shows, save, model, form):
    data = save([CONVERSATIONS[form](*said) for said in SAID])
    assert not shows(model, data, packed(map(chat_ids, MESSAGES), 8))


FUNCTION = {"name": "weather", "parameters": {"type": "object", "scale": 0.5, "required": ["é"]}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
QUOTED_CALL = CALL | {"arguments": json.dumps(CALL["arguments"])}
RESULT = json.dumps({"degrees": [3, -1]})


def with_tool_call(call, result=RESULT, **keys):
    messages = turns("user", "Cold?", "assistant", "", "tool", result, "assistant", "Yes.")
    messages[1] |= {"tool_calls": [{"id": "1", "type": "function", "function": call}], **keys}
    messages[3]["reasoning_content"] = "Below 5."
    return messages


@pytest.mark.parametrize(
    "record",
    [
        {"tools": TOOLS, "messages": with_tool_call(CALL, json.loads(RESULT))},
        {"tools": TOOLS, "messages": with_tool_call(QUOTED_CALL, content=None)},
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                *share_gpt("human", "Cold?", "function_call", json.dumps(CALL)),
                *share_gpt("observation", RESULT),
                {"from": "gpt", "value": "Yes.", "reasoning_content": "Below 5."},
            ],
        },
    ],
    ids=["transformers", "openai", "sharegpt"],
)
def test_tools_and_their_calls(shows, save, model, record):
    chunks = packed([chat_ids(with_tool_call(CALL), tools=TOOLS)] * 4, 8)
    assert not shows(model, save([record] * 4), chunks)


def test_a_system_turn_joins_the_users_where_the_template_takes_none(shows, save, tmp_path):
    model = write_model(tmp_path / "m.gguf", WITHOUT_SYSTEM)
    joined = [turns("user", f"{s}\n\n{a}\n\n{b}", "assistant", c) for s, a, b, c in SAID]
    chunks = packed([chat_ids(messages, WITHOUT_SYSTEM) for messages in joined], 6)
    assert "line 1: the chat template takes no system" in shows(model, save(MESSAGES), chunks)


def test_a_template_that_wants_parts_gets_the_text_ones(shows, save, tmp_path):
    model = write_model(tmp_path / "m.gguf", ONLY_PARTS)
    image = {"type": "image_url", "image_url": {"url": "cat.png"}}
    data = save([turns("user", [image, *parts(a, b)], "assistant", c) for _, a, b, c in SAID])
    kept = [turns("user", parts(a, b), "assistant", parts(c)) for _, a, b, c in SAID]
    chunks = packed([chat_ids(messages, ONLY_PARTS) for messages in kept], 6)
    assert "not text were left out" in shows(model, data, chunks)


def test_a_few_refused_conversations_are_left_out_and_named(shows, save, model):
    data = save([MESSAGES[0], turns("assistant", "Hello"), *MESSAGES[1:]])
    warnings = shows(model, data, packed(map(chat_ids, MESSAGES), 8))
    assert f"{data}, line 2" in warnings and "(the user must speak first)" in warnings


GOOD = jsonl(RECORDS[:2])
BROKEN = {
    "open brace": (GOOD + '{"text": "a"\n' + GOOD, ["line 3 is not valid", "mend or remove"]),
    "open string": (GOOD + '{"text": "a\n' + GOOD, ["line 3 is not valid"]),
    "open list": ("[\n" + GOOD, ["line 4", "cut short"]),
    "python": (GOOD + "{'text': 'a'}\n", ["line 3 is not valid", "at column 2"]),
    "prose": ("My data\n" + GOOD, ["line 1", ".txt"]),
    "other keys": (GOOD + '{"q": "a", "a": "b"}', ["line 3", 'neither "text"', '"q", "a"']),
    "a number": ('{"text": 5}', ['line 1: "text" is 5', "string"]),
    "loose turns": (jsonl(MESSAGES[0]), ["line 1", 'in one {"messages"']),
    "speaker": (jsonl([{"messages": turns("Ann", "Hi")}]), ['"messages[0].role" is "Ann"']),
    "no content": ('{"messages": [{"role": "user", "say": "a"}]}', ['content" is missing']),
    "two lists": (
        jsonl([{"messages": MESSAGES[0], "conversations": share_gpt("human", "Hi")}]),
        ["line 1", "remove one"],
    ),
    "refused": (jsonl([turns("assistant", "Hi")] * 3), ["line 1", "must speak first", "3 of"]),
    "empty": ("\n", ["has no text"]),
    "short": (GOOD[: GOOD.index("\n")], ["at least 128 are needed"]),
    "utf-16": (GOOD.encode("utf-16"), ["not UTF-8"]),
    "gzip": (gzip.compress(GOOD.encode(), mtime=0), ["without compression"]),
    "latin-1": (GOOD.encode() + b'{"text": "caf\xe9"}', ["line 3 is not valid UTF-8"]),
}


@pytest.mark.parametrize("kind", BROKEN)
def test_unusable_records_are_explained(bitlathe, save, model, tmp_path, kind):
    content, phrases = BROKEN[kind]
    data = save(content)
    message = bitlathe.fails("quantize", model, "-o", tmp_path / "q.gguf", "--calibration", data)
    assert all(phrase in message for phrase in (str(data), *phrases)), message
    assert list(tmp_path.iterdir()) == [data]


@pytest.mark.parametrize(
    ("template", "phrase"), [(None, "has no chat template"), ("{% if %}", "cannot read")]
)
def test_conversations_need_a_template(bitlathe, save, tmp_path, template, phrase):
    model, data = write_model(tmp_path / "m.gguf", template), save([RECORDS[0], *MESSAGES])
    message = bitlathe.fails("compare", model, model, "--data", data)
    assert f"{data}, line 2 is a conversation" in message and phrase in message


@pytest.mark.parametrize("start", [jsonl(RECORDS * 300), json.dumps(RECORDS * 300)[:-1]], ids="la")
def test_a_huge_file_is_read_only_as_far_as_needed(shows, save, model, start):
    data = save(start)
    os.truncate(data, 2**36)
    shows(model, data, packed([[BOS, *ids(text)] for text in TEXTS], 8))


@pytest.fixture
def quantized(bitlathe, model, tmp_path):
    def run(*sources, chunks):
        flags = [word for source in sources for word in ("--calibration", source)]
        flags += ["--tokens", chunks * CHUNK, "--scheme", "q8_0"]
        return bitlathe("quantize", model, "-o", tmp_path / "q.gguf", *flags)

    return run


def test_files_share_the_tokens_and_what_is_held_out(quantized, save):
    long, short = words(0, 400), words(1, 400)
    long = TOKENIZER.decode(ids(long)[: 11 * CHUNK + 9])
    short = TOKENIZER.decode(ids(short)[: 3 * CHUNK + 9])
    sources = [save(long, "long.txt"), save(short, "short.txt"), save(MESSAGES * 3)]
    report = quantized(*sources, chunks=13)
    # Of 17 chunks the short file has its 3, and the others 7 each. What is held out is spread
    # over all that calibration leaves, and ends with the last chunk.
    chats = list(map(chat_ids, MESSAGES * 3))
    held_out = [
        np.array(cut_as_llama_perplexity(long, 11))[[7, 10]],
        cut_as_llama_perplexity(short, 3)[-1:],
        packed(chats, sum(map(len, chats)) // CHUNK)[-1:],
    ]
    assert report["calibration_tokens"] == 13 * CHUNK
    assert report["original_perplexity"] == pytest.approx(perplexity(np.vstack(held_out)), rel=1e-4)
    assert report["calibration"] == str(sources[0])
    assert [row["data"] for row in report["calibrations"]] == list(map(str, sources))


def test_files_shorter_than_a_chunk_are_joined(quantized, save):
    texts = [words(seed, 5) for seed in range(16)]
    assert max(len(ids(text)) for text in texts) < CHUNK - 1
    report = quantized(*(save(text, f"{i}.txt") for i, text in enumerate(texts)), chunks=4)
    chunks = packed(
        [[BOS, *ids(text)] for text in texts], sum(len(ids(t)) + 1 for t in texts) // 64
    )
    assert report["original_perplexity"] == pytest.approx(perplexity(chunks[4:]), rel=1e-4)


def test_own_text_makes_up_for_short_files_and_an_unused_one_is_named(quantized, save):
    report = quantized(save("Too short.", "note.txt"), "auto", chunks=8)
    assert report["calibration_tokens"] == 8 * CHUNK
    assert any("note.txt is used; it does not fill" in warning for warning in report["warnings"])


def test_python_takes_a_list(quantized, save, model, tmp_path):
    sources = [save(RECORDS), "auto"]
    expected = quantized(*sources, chunks=12)["original_perplexity"]
    options = {"calibration": sources, "tokens": 12 * CHUNK, "context_tokens": CHUNK}
    report = package.quantize_file(model, tmp_path / "p.gguf", "q8_0", **options, device="cpu")
    assert report["original_perplexity"] == expected


def test_a_chat_model_writes_both_sides_of_conversations(counted, tmp_path):
    # Every turn is "?!", and prose is nothing but "~".
    line, question, exclamation, tilde = (ids(text)[0] for text in "\n?!~")
    logits = np.zeros_like(LOGITS)
    logits[:, tilde] = 30
    logits[line, question] = logits[question, exclamation] = logits[exclamation, EOS] = 60
    model = write_model(tmp_path / "m.gguf", logits=logits, chunk=512)
    counts, warnings = counted(model, "auto", 512)
    conversation = chat_ids(turns("user", "?!", "assistant", "?!") * 20)[:256]
    assert counts == Counter([*conversation, BOS, *[tilde] * 255]) and not warnings


def test_a_request_that_never_ends_is_cut_off(counted, tmp_path):
    logits = np.zeros_like(LOGITS)
    logits[:, ids("~")] = 30
    counts, _ = counted(write_model(tmp_path / "m.gguf", logits=logits), "auto", CHUNK)
    conversation = chat_ids(turns("user", "~" * (CHUNK // 4), "assistant", "~" * CHUNK))
    assert counts == Counter(conversation[:CHUNK])


def test_own_text_is_prose_if_the_template_is_of_no_use(counted, tmp_path):
    base, broken = (write_model(tmp_path / f"{i}.gguf", t) for i, t in enumerate([None, "{% if"]))
    (prose, no_warnings), (counts, warnings) = (counted(m, "auto", 256) for m in (base, broken))
    assert counts == prose and "has no conversations" in warnings and not no_warnings


@pytest.mark.parametrize("pre", ["tekken", "gpt-4o", "deepseek-llm"])
def test_very_long_words_do_not_crash_a_splitter(counted, save, tmp_path, pre):
    model = write_model(tmp_path / "m.gguf", pre=pre)
    runs = ["z", "=", " ", "\n", "7", "水", " \u00a0", "/\n"]
    text = "".join(run * (40_000 // len(run)) + "!" for run in runs)
    counts, _ = counted(model, save(text, "runs.txt"), 2 * CHUNK)
    assert counts == {BOS: 2, ids("z")[0]: 2 * CHUNK - 2}


def test_text_that_cannot_be_read_fails_a_dry_run(bitlathe, save, model, tmp_path):
    command = ("quantize", model, "-o", tmp_path / "q.gguf", "--dry-run", "--calibration")
    good = save(RECORDS)
    assert bitlathe(*command, good)["dry_run"]
    assert "cannot read absent.txt" in bitlathe.fails(*command, good, "--calibration", "absent.txt")
    assert "line 1" in bitlathe.fails(*command, save("{", "broken.json"))


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("quantize m.gguf -o q.gguf --context 64", "give --calibration too"),
        ("quantize m.gguf -o q.gguf --device cpu", "give --calibration too"),
        ("quantize m.gguf -o q.gguf --calibration auto --context 7", "from 8 to 1048576"),
        ("quantize m.gguf -o q.gguf --calibration a.txt --calibration b.txt", "give it once"),
        ("quantize m.onnx -o q.onnx --calibration a.npz --calibration b.npz", "only to GGUF"),
        ("quantize m.onnx -o q.onnx --calibration a.npz --device cpu", "only to GGUF"),
        ("compare m.gguf q.gguf --context 64", "--context applies only"),
        ("compare m.gguf q.gguf --data auto --max-memory lots", "900MB"),
        ("calibrate m.npz --max-memory 1GB", "--max-memory applies only"),
    ],
)
def test_flags_out_of_place_are_usage_errors(bitlathe, save, tmp_path, command, phrase):
    save(TEXT, "a.txt"), save(TEXT, "b.txt")
    assert phrase in bitlathe.fails(*command.split(), status=2, cwd=tmp_path)


def test_a_list_of_turns_is_read_only_as_far_as_it_is_needed(bitlathe, model, tmp_path):
    said = [{"role": role, "content": words(0, 200)} for role in ("user", "assistant")] * 400
    (path := tmp_path / "turns.json").write_text(json.dumps(said)[:-20])
    assert path.stat().st_size > 400_000
    flags = ("--data", path, "--tokens", CHUNK, "-o", tmp_path / "imatrix.gguf")
    assert bitlathe("calibrate", model, *flags)["tokens"] == CHUNK
