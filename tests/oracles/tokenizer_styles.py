"""Generated text, and small trained tokenizers in the style of each model family."""

import json
import random

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
NEMO_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O_PATTERN = NEMO_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
for ending in [f"{LOWER}+", f"{LOWER}*"]:
    GPT4O_PATTERN = GPT4O_PATTERN.replace(ending, ending + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
QWEN35_PATTERN = QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"\s\p{L}", r"\s\p{L}\p{M}"
)
POSSESSIVE_PATTERN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)

PROSE = (
    "the The of and to in is that it was for on with as north south yes maybe Add Morning Paris "
    "capital river don't it's we'll THEY'RE I'd o'clock naïve café Straße McDonald iPhone HTTP "
    "привет мир γειά مرحبا שלום नमस्ते สวัสดี Việt 48213 9057 3.14 1,000,000 ½ ٣٤ Ⅷ . , ! ? — “so”"
)
CODE = [
    "def f(x):\n    return x ** 2\n\n",
    "for (int i = 0; i < n; ++i) {\r\n\tsum += a[i];\r\n}\r\n",
    '{"key": [1, 22, 333, 4444], "ok": true}',
    "<a href='/a/b?c=d'>link</a>\n",
    "        // ======== snake_case camelCase 0xFF\n",
]
CJK = "的一是不了人我在有他这中大来上国東京都日本語のはをにカタカナ한국어입니다。、「」鬱𠮷"
EMOJI = ["🦉", "😀", "👍🏽", "👩\u200d👩\u200d👧", "🇯🇵", "❤\ufe0f", "1\ufe0f\u20e3"]
SPACES = [
    " ",
    "  ",
    "     ",
    "\n",
    "\n\n",
    "\r\n",
    "\t",
    " \n ",
    "\xa0",
    "\u3000",
    "\u180e",
    "\x85",
]
ODD = [
    *("e\u0301", "a\u0307\u0323", "\u1112\u1161\u11ab", "\uac00\u11a7", "\u212b", "a\u1df6\u0323"),
    *("▁", "▁▁", "\0", "\x04", "\x1c", "\x7f", "\ufeff", "\ufffd", "\u2028", "'\u017f", "<0x41>"),
]
MARKERS = [
    *("<s>", "</s>", "<unk>", "<think>", "<think>>", "<thin", "<L>", "<R>", "word", "a b"),
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|user|>"),
]


def mixed_text(size, seed, markers=True):
    """At least `size` bytes of prose, code, CJK, emoji and awkward characters."""
    rng = random.Random(seed)
    words = PROSE.split()

    def any_character():
        code = rng.randrange(rng.choice([0x250, 0x3400, 0x20000]))
        return " " if 0xD800 <= code < 0xE000 else chr(code)

    makers = [
        lambda: " ".join(rng.choices(words, k=rng.randint(1, 9))),
        lambda: rng.choice(CODE)[rng.randrange(8) :],
        lambda: "".join(rng.choices(CJK, k=rng.randint(1, 8))),
        lambda: str(rng.randrange(10 ** rng.randint(1, 9))),
        lambda: rng.choice(EMOJI),
        lambda: rng.choice(SPACES),
        lambda: rng.choice(SPACES),
    ]
    if markers:
        makers += [lambda: rng.choice(ODD), lambda: rng.choice(MARKERS), any_character]
    parts = []
    while size > 0:
        parts.append(rng.choice(makers)())
        size -= len(parts[-1].encode())
    return "".join(parts)


def train(base, merges):
    """The "model" of a tokenizer.json, for the base "byte_level" or "sentencepiece"."""
    tokenizer = Tokenizer(models.BPE())
    reserved = ["<unk>", "<s>", "</s>"]
    if base == "byte_level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        reserved += [f"<0x{byte:02X}>" for byte in range(256)]
        alphabet = [chr(code) for code in range(33, 127)] + list("▁é的一是")
    trainer = trainers.BpeTrainer(
        vocab_size=len(reserved) + len(alphabet) + merges,
        special_tokens=reserved,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        max_token_length=12,
        show_progress=False,
    )
    lines = mixed_text(60_000, seed=1, markers=False).splitlines(keepends=True)
    tokenizer.train_from_iterator(lines + ["north\n\n", "482", "905", "13"] * 500, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    model["vocab"]["zork"] = len(model["vocab"])  # No merge builds it.
    return model


def sequence(key, *steps):
    return {"type": "Sequence", key: list(steps)}


def byte_level(regex=True, prefix=False):
    return {
        "type": "ByteLevel",
        "add_prefix_space": prefix,
        "trim_offsets": True,
        "use_regex": regex,
    }


def split_step(pattern, behavior, invert=False, kind="Regex"):
    return {"type": "Split", "pattern": {kind: pattern}, "behavior": behavior, "invert": invert}


def split_bytes(pattern, behavior="Isolated", invert=False):
    return sequence("pretokenizers", split_step(pattern, behavior, invert), byte_level(regex=False))


def digit_bytes(individual, prefix=False):
    digits = {"type": "Digits", "individual_digits": individual}
    return sequence("pretokenizers", digits, byte_level(prefix=prefix))


def metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def template(eos=False):
    def special(name):
        return {"SpecialToken": {"id": name, "type_id": 0}}

    single = [special("<s>"), {"Sequence": {"id": "A", "type_id": 0}}] + [special("</s>")] * eos
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [],
        "special_tokens": {
            name: {"id": name, "ids": [token], "tokens": [name]}
            for name, token in [("<s>", 1), ("</s>", 2)]
        },
    }


def replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def added_token(token, content, *flags):
    names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return {"id": token, "content": content, **{name: name in flags for name in names}}


def added_tokens(vocab):
    """One added token of each kind, with the ids that `tokenizers` gives them."""
    kinds = [
        *([content, "special"] for content in ["<unk>", "<s>", "</s>"]),
        ["<think>"],
        ["<think>>"],
        ["<L>", "lstrip"],
        ["<R>", "rstrip"],
        ["word", "single_word"],
        ["a b", "normalized"],
    ]
    fresh = iter(range(len(vocab), len(vocab) + len(kinds)))
    return [
        added_token(vocab[kind[0]] if kind[0] in vocab else next(fresh), *kind) for kind in kinds
    ]


def bytes_style(pre_tokenizer, **rest):
    return "byte_level", {"pre_tokenizer": pre_tokenizer, "decoder": byte_level(), **rest}


def pieces_style(**rest):
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    steps = [replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    return "sentencepiece", {
        "model": {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
        "post_processor": template(),
        "decoder": sequence("decoders", *steps),
        **rest,
    }


GEMMA = {
    "normalizer": replace(" ", "▁"),
    "pre_tokenizer": split_step(" ", "MergedWithPrevious", kind="String"),
    "decoder": sequence("decoders", replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"}),
}

# For each style: its base, and what it changes in tokenizer.json.
STYLES = {
    "gpt2": bytes_style(byte_level(), post_processor=byte_level()),
    "smollm2": bytes_style(digit_bytes(individual=True)),
    "llama3": bytes_style(
        split_bytes(LLAMA3_PATTERN),
        model={"ignore_merges": True},
        post_processor=sequence("processors", byte_level(), template()),
    ),
    "qwen": bytes_style(split_bytes(QWEN_PATTERN), normalizer={"type": "NFC"}),
    "nemo": bytes_style(
        split_bytes(NEMO_PATTERN), model={"ignore_merges": True}, post_processor=template()
    ),
    "gpt4o": bytes_style(split_bytes(GPT4O_PATTERN), model={"ignore_merges": True}),
    "qwen35": bytes_style(split_bytes(QWEN35_PATTERN), normalizer={"type": "NFC"}),
    "gemma": pieces_style(**GEMMA),
    "prefix_space": bytes_style(digit_bytes(False, prefix=True), post_processor=template(eos=True)),
    "matches_only": bytes_style(split_bytes(r"\p{L}+|\s", "Removed", invert=True)),
    "empty_matches": bytes_style(split_bytes(r"\p{L}*")),
    "llama2": pieces_style(
        normalizer=sequence("normalizers", {"type": "Prepend", "prepend": "▁"}, replace(" ", "▁"))
    ),
    **{
        f"metaspace_{scheme}" + "_split" * split: pieces_style(
            pre_tokenizer=metaspace(scheme, split)
        )
        for scheme in ["first", "always", "never"]
        for split in [False, True]
    },
    "unknown": pieces_style(
        pre_tokenizer=metaspace("always", True),
        model={"unk_token": "<unk>"},
        decoder=metaspace("always", True),
    ),
    "fused_unknown": pieces_style(
        pre_tokenizer=metaspace("first", False),
        model={"unk_token": "<unk>", "fuse_unk": True},
        decoder=None,
    ),
}


def base_document(base, merges):
    model = train(base, merges)
    return {"version": "1.0", "added_tokens": added_tokens(model["vocab"]), "model": model}


def restyle(document, changes):
    return {**document, **changes, "model": {**document["model"], **changes.get("model", {})}}
