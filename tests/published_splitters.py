"""The pre-tokenizers of published byte-level models, as their tokenizer.json files spell them."""

import transformers
from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
from transformers.convert_slow_tokenizer import TikTokenConverter

WORDS = ByteLevel(add_prefix_space=False)
BYTES = ByteLevel(add_prefix_space=False, use_regex=False)
DIGITS = Digits(individual_digits=True)

CL100K = TikTokenConverter().pattern
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
SCRIPTS = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
BLOOM = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"
DEEPSEEK_V3 = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
)
# DeepSeek LLM lists every letter that has a case. This is the start and the end of its list.
CASED = "\\s?[A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\\p{Lu}\\p{Ll}\U0001e900-\U0001e943]+"
SIGNS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
LING = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
SEED = CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1}| ?[^\s\p{L}\p{N}\r\n]+|" + SPACES


def by_case(digits, ending=""):
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [f"{lead}{upper}*{lower}+{ending}", f"{lead}{upper}+{lower}*{ending}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", SPACES])


TEKKEN = by_case(r"\p{N}")
O200K = by_case(r"\p{N}{1,3}", f"{CONTRACTION}?")
THOUSANDS = by_case(r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}")


def split(*steps):
    return Sequence([Split(Regex(s), "isolated") if isinstance(s, str) else s for s in steps])


def keep(pattern):
    return Sequence([Split(Regex(pattern), "removed", invert=True), BYTES])


def of_class(tokenizer):
    return tokenizer().backend_tokenizer.pre_tokenizer


# Each has its pre-tokenizer, ignore_merges, and llama.cpp's name for it.
SPLITTERS = {
    "GPT-2": (WORDS, False, "gpt-2"),
    "SmolLM, Granite 3": (split(DIGITS, WORDS), False, "smollm"),
    "Llama 3": (split(CL100K, BYTES), True, "llama-bpe"),
    "LFM2": (split(CL100K, BYTES), False, "smaug-bpe"),
    "Phi-4, Granite 4": (keep(CL100K), False, "smaug-bpe"),
    "Qwen3": (of_class(transformers.Qwen2Tokenizer), False, "qwen2"),
    "Qwen3.5": (of_class(transformers.Qwen3_5Tokenizer), False, "qwen35"),
    "Mistral 3, Nemotron-H": (split(TEKKEN, BYTES), True, "tekken"),
    "Tekken by thousands": (split(THOUSANDS, BYTES), True, "tekken-num3"),
    "gpt-oss": (split(O200K, BYTES), True, "gpt-4o"),
    "MiniMax-M2, Phi-4-mini": (keep(O200K), False, "gpt-4o"),
    "DeepSeek V3": (split(r"\p{N}{1,3}", HAN_AND_KANA, DEEPSEEK_V3, BYTES), False, "deepseek-v3"),
    "DeepSeek Coder": (
        split("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", SCRIPTS, DIGITS, BYTES),
        False,
        "deepseek-coder",
    ),
    "DeepSeek LLM": (
        split("[\r\n]", CASED, SIGNS, r"\s+$", SCRIPTS, DIGITS, BYTES),
        False,
        "deepseek-llm",
    ),
    "BLOOM": (split(BLOOM, BYTES), False, "bloom"),
    "Viking": (split(BLOOM, DIGITS, BYTES), False, "viking"),
    "Ling": (split(LING, BYTES), False, "bailingmoe"),
    "Seed-Coder": (split(SEED, BYTES), False, "seed-coder"),
    "MiniCPM5": (split(r"\p{N}{1,3}", CL100K.replace("{1,3}", "+"), BYTES), True, "minicpm5"),
    "Ufakzeka": (
        split(CL100K.replace("{1,3}", "").removeprefix(f"{CONTRACTION}|"), BYTES),
        False,
        "ufakzeka",
    ),
}
