"""`pd-engine tokenize` gives the ids that `tokenizers` gives."""

import base64
import functools
import json
import random
import unicodedata
from itertools import product
from pathlib import Path

import pytest
import tokenizer_styles as styles
from huggingface_hub import hf_hub_download
from smollm2 import snapshot
from tokenizers import Tokenizer

MEGABYTE = 1 << 20


@pytest.fixture(scope="module")
def megabyte():
    return styles.mixed_text(MEGABYTE, seed=7)


@pytest.fixture
def ids_of(pd, tmp_path):
    def run(folder, text, *flags):
        file = tmp_path / "text.txt"
        file.write_bytes(text.encode())
        return pd("tokenize", folder, "--file", file, *flags)["ids"]

    return run


@pytest.fixture
def check(ids_of):
    def run(folder, text, special=True):
        reference = Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        want = reference.encode_batch_fast([text], add_special_tokens=special)[0].ids
        got = ids_of(folder, text, *([] if special else ["--no-special"]))
        if got != want:  # pytest would take minutes to describe the difference
            shorter = min(len(got), len(want))
            at = next((i for i in range(shorter) if got[i] != want[i]), shorter)
            near = slice(max(at - 3, 0), at + 6)
            pytest.fail(f"at {at}: {got[near]} != {want[near]}, {reference.decode(want[near])!a}")

    return run


def save(document, folder):
    (folder / "tokenizer.json").write_text(json.dumps(document))
    return folder


@functools.cache
def trained(base):
    return styles.base_document(base, merges=2000)


def stand_in(name, folder):
    base, changes = styles.STYLES[name]
    return save(styles.restyle(trained(base), changes), folder)


def byte_level_document(vocab, merges, specials, style):
    added = [styles.added_token(len(vocab) + i, name, "special") for i, name in enumerate(specials)]
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    document = styles.restyle({"added_tokens": added, "model": model}, styles.STYLES[style][1])
    return {**document, "post_processor": None}


def real_llama2(data, _):
    return data / "tokenizers/phi-3-mini"


def real_llama3(data, folder):
    source = data / "tokenizers/llama3.2"
    vocab = json.loads((source / "encoder.json").read_bytes())
    merges = (source / "vocab.bpe").read_bytes().decode().strip("\n").split("\n")
    return save(byte_level_document(vocab, merges, ["<|eot_id|>"], "llama3"), folder)


def real_qwen(data, folder):
    """From tiktoken's ranks, where any two tokens that join into a third may merge."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    alphabet = {byte: 0x100 + index for index, byte in enumerate(hidden)}
    vocab = {}
    for line in (data / "tokenizers/qwen/qwen.tiktoken").read_text().splitlines():
        token, rank = line.split()
        vocab[base64.b64decode(token).decode("latin-1").translate(alphabet)] = int(rank)
    merges = []
    for token in sorted(vocab, key=vocab.get):
        cuts = [(token[:at], token[at:]) for at in range(1, len(token))]
        pairs = [(left, right) for left, right in cuts if left in vocab and right in vocab]
        merges += sorted(pairs, key=lambda pair: (vocab[pair[0]], vocab[pair[1]]))
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return save(byte_level_document(vocab, merges, specials, "qwen"), folder)


@pytest.mark.parametrize("name", styles.STYLES)
def test_trained_stand_in(check, megabyte, tmp_path, name):
    folder = stand_in(name, tmp_path)
    check(folder, megabyte)
    check(folder, " " + megabyte[:2000], special=False)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
)
def test_split_behavior(check, tmp_path, behavior, invert):
    """Every string of up to four of these characters is a token, so each cut shows."""
    letters = "ab.["
    words = ["".join(word) for size in range(1, 5) for word in product(letters, repeat=size)]
    vocab = {word: i for i, word in enumerate(words)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "ignore_merges": True}
    text = "".join(random.Random(1).choices(letters, k=3000))
    for kind, pattern in [("String", "."), ("String", "[a"), ("Regex", "[ab]"), ("Regex", "a*")]:
        step = styles.split_step(pattern, behavior, invert, kind)
        check(save({"model": model, "pre_tokenizer": step}, tmp_path), text)


def test_possessive_pattern(check, megabyte, tmp_path):
    changes = styles.bytes_style(styles.split_bytes(styles.POSSESSIVE_PATTERN))[1]
    check(save(styles.restyle(trained("byte_level"), changes), tmp_path), megabyte[:100_000])


@pytest.mark.parametrize(
    "model", ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"]
)
def test_published_tokenizer(check, megabyte, model):
    check(Path(hf_hub_download(model, "tokenizer.json")).parent, megabyte)


def test_smollm2(check, megabyte):
    files = ["tokenizer*.json", "special_tokens_map.json"]
    check(snapshot(files), megabyte)


@pytest.mark.parametrize(
    ("make", "vectors"),
    [(real_llama2, "llama-spm"), (real_llama3, "llama-bpe"), (real_qwen, "qwen2")],
)
def test_real_vocabulary(check, ids_of, megabyte, data, tmp_path, make, vectors):
    folder = make(data, tmp_path)
    check(folder, megabyte)

    # llama.cpp's vectors show that the conversion above is right too.
    stem = data / f"vocab/ggml-vocab-{vectors}.gguf"
    texts = Path(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    answers = Path(f"{stem}.out").read_text().splitlines()
    assert len(texts) == 46
    for text, answer in zip(texts, answers, strict=True):
        assert ids_of(folder, text, "--no-special") == list(map(int, answer.split())), repr(text)


@pytest.mark.parametrize("name", ["smollm2", "llama3", "nemo", "llama2"])
def test_long_runs(check, tmp_path, name):
    runs = ["t", " ", "\n", "T", "the", "的", "=", "7"]
    check(stand_in(name, tmp_path), ".".join(run * 50_000 for run in runs))


@pytest.mark.parametrize("name", ["smollm2", "qwen", "nemo", "qwen35"])
def test_every_character_has_the_same_class(check, tmp_path, name):
    """Merges of "a" or "." with any byte show where the text was cut."""
    alphabet = sorted(token for token in trained("byte_level")["model"]["vocab"] if len(token) == 1)
    merges = [[left, right] for left in "a." for right in alphabet]
    vocab = {token: i for i, token in enumerate(alphabet + ["".join(pair) for pair in merges])}
    codes = [*range(0xD800), *range(0xF900, 0x20000), *range(0x20000, 0x110000, 97)]
    text = "".join(f"a{chr(code)}\n.{chr(code)}\n" for code in codes)
    check(save(byte_level_document(vocab, merges, [], name), tmp_path), text)


def test_added_tokens_see_the_same_words_and_spaces(check, tmp_path):
    codes = [*range(0xD800), *range(0xF900, 0x20000)]
    check(stand_in("gpt2", tmp_path), "".join(f"<R>{chr(code)}word" for code in codes))


def test_nfc(check, tmp_path):
    characters = [chr(code) for code in [*range(0xD800), *range(0xF900, 0x1F000)]]
    characters += map(chr, range(0x2F800, 0x2FA20))
    marks = [c for c in characters if unicodedata.combining(c)]
    pool = marks + [chr(code) for code in range(0x1100, 0x1200)] + list("aeoAsα가\u09c7\u09be") * 50
    text = "".join(f"a\u0345{c}\u0334{unicodedata.normalize('NFD', c)}" for c in characters)
    text += "".join(random.Random(3).choices(pool, k=100_000))
    check(stand_in("qwen", tmp_path), text)
