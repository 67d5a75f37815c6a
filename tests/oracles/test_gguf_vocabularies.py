"""The tokenizers of GGUF files, against llama.cpp's vectors, its program and `tokenizers`."""

import functools
import json
from pathlib import Path

import gguf
import pytest
import tokenizer_styles as styles
from gguf_files import finish
from huggingface_hub import hf_hub_download
from test_gguf import assert_ids_of_llama_cpp, write_vocabulary
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

Kind = gguf.TokenType

# llama.cpp's models/ggml-vocab-NAME.gguf, each with a control token of its own.
WITH_VECTORS = {
    "command-r": "<PAD>",
    "deepseek-coder": "<｜end▁of▁sentence｜>",
    "deepseek-llm": "<｜end▁of▁sentence｜>",
    "falcon": "<|endoftext|>",
    "gemma-4": "<eos>",
    "gpt-2": "<|endoftext|>",
    "llama-bpe": "<|eot_id|>",
    "llama-spm": "</s>",
    "mpt": "<|endoftext|>",
    "phi-3": "<s>",
    "qwen2": "<|im_end|>",
    "qwen35": "<|im_end|>",
    "refact": "<|endoftext|>",
    "starcoder": "<|endoftext|>",
}
REFUSED = {
    "aquila": "names no pre-tokenizer",
    "gpt-neox": "names no pre-tokenizer",
    "bert-bge": '"bert" is not supported',
    "nomic-bert-moe": "is not supported",
}

TEXT = styles.mixed_text(30_000, seed=11, markers=False) + "I'LL pay a/\n\n/b e\u0301 ！：‘x’ \t"
TEXT += "<table> <b>a</b> ▁▁" + "".join(run * 70 + "x" for run in " \n\t")


def vocabulary(data, name):
    path = data / f"vocab/ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"PD_TEST_DATA has no vocab/{path.name}")
    return path


def text_for(pre):
    """To DeepSeek LLM's pattern U+3000 is punctuation, but llama.cpp sees only a space."""
    return TEXT.replace("\u3000", "") if pre == "deepseek-llm" else TEXT


def ids_of(pd, model, text, *flags):
    return pd("tokenize", model, "--file", "-", *flags, stdin=text.encode())["ids"]


@pytest.mark.parametrize("name", WITH_VECTORS)
def test_vocabulary_gives_its_vectors(pd, data, name):
    path = vocabulary(data, name)
    end = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(end).split(end)
    answers = Path(f"{path}.out").read_text().splitlines()
    assert len(texts) == len(answers) >= 46
    # What follows a control token is read as a text of its own, so one run does for all.
    ids = ids_of(pd, path, "".join(WITH_VECTORS[name] + text for text in texts), "--no-special")
    assert ids == [int(token) for answer in answers for token in [ids[0], *answer.split()]]


@pytest.mark.parametrize(
    "name", "baichuan command-r deepseek-llm falcon gemma-4 mpt phi-3 qwen35".split()
)
def test_vocabulary_agrees_with_llama_cpp(pd, data, tmp_path, name):
    assert_ids_of_llama_cpp(pd, vocabulary(data, name), text_for(name), tmp_path)


@pytest.mark.parametrize("name", REFUSED)
def test_vocabulary_is_refused(pd, data, name):
    assert REFUSED[name] in pd.error("tokenize", vocabulary(data, name), "a")


@pytest.fixture(scope="module")
def crossing(tmp_path_factory):
    """A vocabulary whose merges cross every border at which a pre-tokenizer might cut."""
    folder = tmp_path_factory.mktemp("crossing")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>"],
        max_token_length=8,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT[at : at + 500] for at in range(0, len(TEXT), 400)], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


@pytest.mark.parametrize(
    "pre",
    "chatglm-bpe command-r deepseek-llm falcon granite-docling lfm2 mpt olmo phi-2 qwen35".split(),
)
def test_pre_tokenizer_agrees_with_llama_cpp(pd, tmp_path, crossing, pre):
    path = write_vocabulary(tmp_path / "a.gguf", crossing, pre)
    assert_ids_of_llama_cpp(pd, path, text_for(pre), tmp_path)


@pytest.mark.parametrize(
    ("pre", "pattern", "whole_words", "opening"),
    [
        ("gpt-4o", styles.GPT4O_PATTERN, False, ""),
        ("llama4", styles.GPT4O_PATTERN, False, ""),
        ("pixtral", styles.NEMO_PATTERN, True, "<s>"),
        ("glm4", styles.LLAMA3_PATTERN, True, ""),
        ("qwen35", styles.QWEN35_PATTERN, False, ""),
    ],
    ids=lambda value: str(value)[:7],
)
def test_pre_tokenizer_agrees_with_tokenizers(
    pd, tmp_path, crossing, pre, pattern, whole_words, opening
):
    """llama.cpp only approximates the patterns that go by case, and build 9222 predates others."""
    document = json.loads((crossing / "tokenizer.json").read_text())
    document["pre_tokenizer"] = styles.split_bytes(pattern)
    document["model"]["ignore_merges"] = whole_words
    expected = Tokenizer.from_str(json.dumps(document)).encode(opening + TEXT).ids
    assert ids_of(pd, write_vocabulary(tmp_path / "a.gguf", crossing, pre), TEXT) == expected


@pytest.mark.parametrize(
    ("model", "pre"),
    [
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "refact"),
    ],
)
def test_published_tokenizer_agrees_with_llama_cpp(pd, tmp_path, model, pre):
    (tmp_path / "tokenizer.json").symlink_to(hf_hub_download(model, "tokenizer.json"))
    path = write_vocabulary(tmp_path / "a.gguf", tmp_path, pre)
    assert_ids_of_llama_cpp(pd, path, TEXT, tmp_path)


def is_user_defined(token):
    """Gemma 3 finds its runs of white space and its tags before it merges anything."""
    is_run = token.strip("\n") == "" or token.strip("\t") == "" or token.strip("▁") == ""
    is_tag = token[0] + token[-1] == "<>" and token.strip("</>").isalnum()
    return (is_run and token != "▁") or (is_tag and not token.startswith("<0x"))


def write_gemma(folder, tokens, merges, controls, version):
    """tokenizer.json, and the file that llama.cpp's converter makes of it. BOS is the first."""
    found = [token for token in tokens if version == 3 and is_user_defined(token)]
    kinds = dict.fromkeys(found, Kind.USER_DEFINED) | dict.fromkeys(controls, Kind.CONTROL)
    ids = {token: i for i, token in enumerate(tokens)}
    added = [
        styles.added_token(ids[token], token, *["special"] * (kind == Kind.CONTROL))
        for token, kind in kinds.items()
    ]
    model = {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": True}
    document = {**styles.GEMMA, "added_tokens": added, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(document, ensure_ascii=False, indent=2))

    kinds |= {f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)}
    spaced = {token: token.replace("▁", " ") for token in found}
    writer = gguf.GGUFWriter(folder / "a.gguf", "llama")
    writer.add_tokenizer_model("llama" if version == 3 else "gemma4")
    writer.add_token_list([spaced.get(token, token) for token in tokens])
    writer.add_token_types([kinds.get(token, Kind.NORMAL) for token in tokens])
    writer.add_token_scores([-1000.0 if token in kinds else -float(ids[token]) for token in tokens])
    if version == 4:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(ids[controls[0]])
    writer.add_add_space_prefix(False)
    finish(writer)
    return folder / "a.gguf"


def check_gemma(pd, tmp_path, tokens, merges, controls, version):
    path = write_gemma(tmp_path, tokens, merges, controls, version)
    text = TEXT + " a ".join(controls)
    assert_ids_of_llama_cpp(pd, path, text, tmp_path)
    text += styles.mixed_text(200_000, seed=12)
    expected = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert ids_of(pd, tmp_path, text) == expected
    if version == 4:
        assert ids_of(pd, path, text, "--no-special") == expected


@pytest.mark.parametrize("version", [3, 4])
def test_gemma_stand_in(pd, tmp_path, version):
    model = styles.train("sentencepiece", merges=2000)
    # As in Gemma, no token mixes line breaks with other characters.
    merges = [pair for pair in model["merges"] if "\n" not in "".join(pair)] + [["\n", "\n"]]
    tokens = [token for token in model["vocab"] if "\n" not in token]
    tokens += ["\n", "\n\n", "<table>", "<b>", "</b>", "<end_of_turn>"]
    check_gemma(pd, tmp_path, tokens, merges, ["<s>", "</s>", "<end_of_turn>"], version)


@functools.cache
def read_pieces(path):
    fields = gguf.GGUFReader(path).fields
    merges = [merge.split(" ") for merge in fields["tokenizer.ggml.merges"].contents()]
    return fields["tokenizer.ggml.tokens"].contents(), merges


@pytest.mark.parametrize("version", [3, 4])
def test_gemma_at_full_size(pd, data, tmp_path, version):
    """Gemma 4's pieces stand in for Gemma 3's too, of which over 6,000 are added tokens."""
    tokens, merges = read_pieces(vocabulary(data, "gemma-4"))
    assert sum(map(is_user_defined, tokens)) > 6000
    controls = ["<bos>", "<eos>", "<|turn>", "<turn|>", "<|tool>"]
    check_gemma(pd, tmp_path, tokens, merges, controls, version)
