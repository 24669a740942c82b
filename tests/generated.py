"""Small models with seeded random weights, in the forms that people have real ones."""

import io
import json
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
TEXT = (
    "The miller's wheel turned 12345 times before noon, and nobody counted it but the cat.\n\n"
    "She'd weighed the grain twice:  once in the barn (3.75 kg), and once at the mill.\n"
    "They'll say it's the same, won't they? I'M SURE THEY'RE wrong by 2024 grains!\n"
    "    def round_to(x, step=0.25):\n\t\treturn step * round(x / step)  # nearest\r\n"
    "Un café très serré, s'il vous plaît. Größe zählt. Мельница мелет. 水车在转。 🙂\n"
    "camelCaseNames and HTTPServer/paths/like/this... cost $1,000,000 in 1999 or   42.\n"
)


def byte_level_tokenizer(pre_tokenizer=None, size=512, **options):
    """A BPE tokenizer trained on TEXT. Its token 0 is END."""
    tokenizer = Tokenizer(models.BPE(**options))
    # Trained without splitting, so that some merges cross the borders that a pre-tokenizer draws.
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=6,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.pre_tokenizer = pre_tokenizer or pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


@cache
def _vocabulary():
    model = json.loads(byte_level_tokenizer().to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(m) for m in model["merges"]]


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_shapes(*, width, hidden, layers, heads, kv_heads, vocabulary, experts, tied, fused):
    kv_width = width // heads * kv_heads
    stack = (experts,) if experts else ()
    suffix = "_exps" if experts else ""
    layer = {"attn_norm": (width,)}
    if fused:
        layer["attn_qkv"] = (width + 2 * kv_width, width)
    else:
        layer |= {"attn_q": (width, width), "attn_k": (kv_width, width)}
        layer["attn_v"] = (kv_width, width)
    layer |= {"attn_output": (width, width), "ffn_norm": (width,)}
    if experts:
        layer["ffn_gate_inp"] = (experts, width)
    layer[f"ffn_gate{suffix}"] = layer[f"ffn_up{suffix}"] = (*stack, hidden, width)
    layer[f"ffn_down{suffix}"] = (*stack, width, hidden)

    shapes = {"token_embd": (vocabulary, width)}
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes["output_norm"] = (width,)
    if not tied:
        shapes["output"] = (vocabulary, width)
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_llama_gguf(
    path,
    *,
    width=256,
    hidden=512,
    layers=2,
    heads=4,
    kv_heads=2,
    experts=0,
    vocabulary=0,
    tied=False,
    fused=False,
    dtype="f16",
    architecture="llama",
    alignment=None,
    tensors_per_part=0,
    settings=None,
    edit=None,
    seed=0,
):
    """Writes a model that llama.cpp runs, and returns its path (the first part's, if split).

    `dtype` is any type that the gguf package encodes. `edit` is given the dict of f32 arrays, to
    change before they are written. `settings` are further keys of the architecture. Tokens that no
    text gives fill the `vocabulary`.
    """
    tokens, merges = _vocabulary()
    tokens = tokens + [f"spare{i}" for i in range(len(tokens), vocabulary)]
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_per_part)
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_name("generated")
    writer.add_block_count(layers)
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        settings = {"expert_used_count": 2} | (settings or {})
    for key, value in (settings or {}).items():
        kind = gguf.GGUFValueType.get_type(value)
        kind = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token == END else 1 for token in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)

    shapes = llama_shapes(
        width=width,
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        vocabulary=len(tokens),
        experts=experts,
        tied=tied,
        fused=fused,
    )
    random = np.random.default_rng(seed)
    arrays = {
        name: (len(shape) == 1) + 0.05 * random.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }
    if edit:
        edit(arrays)
    for name, array in arrays.items():
        stays_f32 = array.ndim == 1 or "ffn_gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if stays_f32 else dtype.upper()]
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    first = writer.format_shard_names(Path(path))[0]
    finish_gguf(writer)
    return first


def correlate(arrays):
    """An `edit` that gives the embeddings few directions, as trained models' activations have."""
    random = np.random.default_rng(1)
    tokens, width = arrays["token_embd.weight"].shape
    low_rank = random.standard_normal((tokens, 16)) @ random.standard_normal((16, width))
    arrays["token_embd.weight"] += np.float32(0.2 * low_rank)


def add_huge_channels(arrays):
    """An `edit` after which, as in trained models, some inputs are huge and meet small weights."""
    correlate(arrays)
    huge = slice(5, None, 64)
    for name, array in arrays.items():
        if not name.startswith("blk."):
            continue
        if "_norm" in name or "ffn_up" in name:
            array[huge] *= 20
        if "_norm" not in name and "attn_output" not in name:
            array[:, huge] /= 20


def shuffled_text(path, seed=0, words=3000):
    chosen = np.random.default_rng(seed).choice(TEXT.replace("\r", "").split(" "), words)
    path.write_text(" ".join(chosen))
    return path


def importance_for(model, seed=0):
    """Mean squares, [matrices, columns], for each matrix in the layers of a GGUF file."""
    random = np.random.default_rng(seed)
    return {
        tensor.name: random.lognormal(size=(int(tensor.shape[2:].prod()), int(tensor.shape[0])))
        for tensor in gguf.GGUFReader(model).tensors
        if tensor.name.startswith("blk.") and len(tensor.shape) > 1
    }


def write_imatrix(path, means, *, legacy=False, unreached=()):
    """Writes what importance_for gives. No token reaches the experts numbered in `unreached`."""
    calls, dataset = 4, "/texts/sample.txt"
    if legacy:
        pieces = [np.int32(len(means))]
        for name, mean in means.items():
            pieces += [np.int32(len(name)), name.encode(), np.int32([calls, mean.size])]
            pieces.append(np.float32(mean) * calls)
        pieces += [np.int32([calls, len(dataset)]), dataset.encode()]
        Path(path).write_bytes(b"".join(bytes(memoryview(piece)) for piece in pieces))
        return path
    writer = gguf.GGUFWriter(path, "")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", [dataset])
    writer.add_uint32("imatrix.chunk_count", calls)
    writer.add_uint32("imatrix.chunk_size", 512)
    for name, mean in means.items():
        counts = np.full((len(mean), 1), 512 * calls, np.float32)
        if len(mean) > 1:
            counts[list(unreached)] = 0
        writer.add_tensor(f"{name}.in_sum2", np.float32(mean) * counts)
        writer.add_tensor(f"{name}.counts", counts)
    finish_gguf(writer)
    return path


def write_checkpoint(folder, family="llama", *, dtype="float32", shard_size="1GB", **settings):
    """Saves a checkpoint and its tokenizer with transformers, and returns the folder.

    `family` is a model_type, and `settings` are those of its config.
    """
    import torch
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 512, "vocab_size": 544}
    if family != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, bos_token_id=0, eos_token_id=0, **sizes | settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Far from the usual start, so that attention, biases and norms all show in the logits.
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * weight.shape[-1] ** -0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder, byte_level_tokenizer())
    return Path(folder)


def word_piece_tokenizer(**options):
    """BERT's tokenizer, with the pieces of TEXT's words. `options` are BertTokenizer's."""
    import transformers

    text = TEXT + TEXT.lower()
    words = [word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(text)]
    pieces = {word[:3] for word in words} | {f"##{word[3:5]}" for word in words if word[3:]}
    pieces |= {start + letter for letter in "".join(words) for start in ("", "##")}
    # With no "z", some words are unknown.
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(pieces - {"z", "##z"})]
    return transformers.BertTokenizer({token: i for i, token in enumerate(tokens)}, **options)


def train_sentencepiece(**options):
    """The bytes of a SentencePiece model of TEXT."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()), model_writer=model, minloglevel=2, **options
    )
    return model.getvalue()


@cache
def unigram_model():
    """As XLM-RoBERTa's sentencepiece.bpe.model, with its character map."""
    return train_sentencepiece(vocab_size=160, hard_vocab_limit=False, character_coverage=0.99)


def unigram_tokenizer():
    """XLM-RoBERTa's tokenizer, made from unigram_model()."""
    import transformers
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto

    model = ModelProto.FromString(unigram_model())
    vocab = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    vocab += [*((piece.piece, piece.score) for piece in model.pieces[3:]), ("<mask>", 0.0)]
    character_map = model.normalizer_spec.precompiled_charsmap
    return transformers.XLMRobertaTokenizer(vocab, _spm_precompiled_charsmap=character_map)


def save_tokenizer(folder, tokenizer, **settings):
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": END, "eos_token": END}
    usual["chat_template"] = CHAT_TEMPLATE
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(usual | settings))
