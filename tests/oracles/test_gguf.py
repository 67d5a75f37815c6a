"""GGUF files against the `gguf` package, llama.cpp's programs, and the same models' folders."""

import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizer_styles as styles
from gguf_files import LLAMA_CPP, add_config, add_tokenizer, convert, finish, quantise
from random_models import FAMILIES, random_model, random_tokens
from smollm2 import snapshot
from test_tokenizer import real_llama3, real_qwen
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

WHOLE_BLOCKS = FAMILIES[0].parents[1] / "quantised/whole_blocks"
Type = gguf.GGMLQuantizationType
SUPPORTED = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K".split()


def write_embedding(path, kind):
    """Random bytes as a model's only tensor."""
    config = json.loads((WHOLE_BLOCKS / "config.json").read_text()) | {"hidden_size": 768}
    block, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(kind).integers(0, 256, (300, 768 // block * size), np.uint8)
    writer = gguf.GGUFWriter(path, "llama")
    add_config(writer, config)
    writer.add_tensor("token_embd.weight", data, raw_dtype=kind)
    finish(writer)
    return data


@pytest.mark.parametrize("name", SUPPORTED)
def test_random_blocks_decode_bit_for_bit(pd, tmp_path, name):
    data = write_embedding(tmp_path / "a.gguf", Type[name])
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, Type[name]).ravel()
    program = Path(pd.path).parents[1] / "tests/bin/gguf_expand"
    ours = np.frombuffer(subprocess.check_output([program, tmp_path / "a.gguf"]), np.float32)
    numbers = ~np.isnan(expected)
    assert numbers.mean() > 0.9
    assert np.array_equal(np.isnan(ours), ~numbers)
    assert np.array_equal(ours[numbers].view(np.uint32), expected[numbers].view(np.uint32))


def test_every_other_type_is_refused_by_name(pd, tmp_path):
    others = ("Q2_K", "Q3_K", "IQ", "TQ", "MXFP4", "NVFP4", "Q1_0")  # see test_encodings.py
    for kind in Type:
        if kind.name not in SUPPORTED and not kind.name.startswith(others):
            write_embedding(tmp_path / "a.gguf", kind)
            assert f"type {kind.name}," in pd.error("run", tmp_path / "a.gguf", "--ids", 1)


def top_logprobs(pd, model):
    ids = ",".join(map(str, random_tokens(2, 100, 250)))
    flags = ["-n", 2, "--ignore-eos", "--logprobs", 20, "--device", "reference"]
    return sum(pd("run", model, "--ids", ids, "--temperature", 0, *flags)["top_logprobs"], [])


@pytest.mark.parametrize("family", FAMILIES, ids=lambda folder: folder.name)
def test_family_agrees_with_its_folder(pd, tmp_path, family):
    random_model(family).save_pretrained(tmp_path / "folder")
    expected = top_logprobs(pd, tmp_path / "folder")
    ours = top_logprobs(pd, convert(tmp_path / "folder", tmp_path / "modèle.gguf"))
    assert [top["id"] for top in ours] == [top["id"] for top in expected]
    # Llama 3's divisors are rounded to f32; nothing else differs.
    assert max(abs(a["logprob"] - b["logprob"]) for a, b in zip(ours, expected, strict=True)) < 1e-4


def test_mixed_and_split_file_agrees_with_its_expansion(pd, tmp_path):
    """Quantised Q and K rows go back in order, in the parts that llama.cpp's own tool writes."""
    random_model(WHOLE_BLOCKS).save_pretrained(tmp_path / "folder")
    kinds = [Type[name] for name in SUPPORTED if not name.endswith("_K")]

    def packed(name, matrix):
        kind = kinds[sum(name.encode()) % len(kinds)]
        return gguf.quantize(matrix, kind), kind

    def expanded(name, matrix):
        return gguf.dequantize(*packed(name, matrix)), None

    whole = convert(tmp_path / "folder", tmp_path / "whole.gguf", store=packed)
    command = [LLAMA_CPP / "llama-gguf-split", "--split-max-tensors", "6", whole, tmp_path / "part"]
    subprocess.run(command, check=True, capture_output=True)
    parts = sorted(tmp_path.glob("part-*.gguf"))
    assert len(parts) > 2
    plain = convert(tmp_path / "folder", tmp_path / "plain.gguf", store=expanded)
    assert top_logprobs(pd, parts[1]) == top_logprobs(pd, plain)


def test_a_file_without_a_tokenizer(pd, tmp_path):
    random_model(FAMILIES[0]).save_pretrained(tmp_path / "folder")
    path = convert(tmp_path / "folder", tmp_path / "a.gguf")
    assert pd("bench", path, "-p", 8, "-n", 2, "--repeat", 1)["results"][0]["weights"] == "f32"
    assert "--ids" in pd.error("run", path, "Hello")


def write_vocabulary(path, folder, pre):
    writer = gguf.GGUFWriter(path, "llama")
    add_tokenizer(writer, folder, pre)
    finish(writer)
    return path


@pytest.mark.parametrize(
    ("name", "make", "separator"),
    [
        ("gpt-2", None, "<|endoftext|>"),
        ("llama-spm", None, "</s>"),
        ("llama-bpe", real_llama3, "<|eot_id|>"),
        ("qwen2", real_qwen, "<|im_end|>"),
    ],
)
def test_vocabulary_gives_its_46_vectors(pd, data, tmp_path, name, make, separator):
    stem = data / f"vocab/ggml-vocab-{name}.gguf"
    path = write_vocabulary(tmp_path / "a.gguf", make(data, tmp_path), name) if make else stem
    texts = Path(f"{stem}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    answers = Path(f"{stem}.out").read_text().splitlines()
    assert len(texts) == len(answers) == 46
    # What follows a control token is read as a text of its own, so one run does for all.
    text = "".join(separator + text for text in texts)
    ids = pd("tokenize", path, "--file", "-", "--no-special", stdin=text.encode())["ids"]
    assert ids == [int(token) for answer in answers for token in [ids[0], *answer.split()]]


def assert_ids_of_llama_cpp(pd, path, text, tmp_path):
    file = tmp_path / "text.txt"
    file.write_bytes(text.encode())
    command = [LLAMA_CPP / "llama-tokenize", "-m", path, "-f", file, "--ids", "--no-escape"]
    expected = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    assert pd("tokenize", path, "--file", file)["ids"] == expected


TEXT = " ".join(
    [styles.PROSE, *styles.CODE, styles.CJK, *styles.EMOJI, "I'LL pay 48213.5 camelCase a/\n\n/b"]
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A vocabulary whose merges cross every border at which a pre-tokenizer might cut."""
    folder = tmp_path_factory.mktemp("trained")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        initial_alphabet=alphabet, special_tokens=["<s>", "</s>"], max_token_length=6
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    return folder


@pytest.mark.parametrize(
    "pre",
    "gpt-2 smollm starcoder refact llama-bpe llama3 llama-v3 falcon3 smaug-bpe dbrx qwen2 "
    "deepseek-r1-qwen deepseek-coder".split(),
)
def test_pre_tokenizer_agrees_with_llama_cpp(pd, tmp_path, trained, pre):
    path = write_vocabulary(tmp_path / "a.gguf", trained, pre)
    assert_ids_of_llama_cpp(pd, path, TEXT, tmp_path)


def test_tekken_agrees_with_tokenizers(pd, tmp_path, trained):
    """llama.cpp only approximates this pattern, and cuts words at combining marks."""
    document = json.loads((trained / "tokenizer.json").read_text())
    document["pre_tokenizer"] = styles.split_bytes(styles.NEMO_PATTERN)
    document["model"]["ignore_merges"] = True
    expected = Tokenizer.from_str(json.dumps(document)).encode("<s>" + TEXT).ids
    path = write_vocabulary(tmp_path / "a.gguf", trained, "tekken")
    assert pd("tokenize", path, "--file", "-", stdin=TEXT.encode())["ids"] == expected


def test_sentencepiece_agrees_with_llama_cpp(pd, data, tmp_path):
    text = styles.mixed_text(50_000, seed=3)
    assert_ids_of_llama_cpp(pd, data / "vocab/ggml-vocab-llama-spm.gguf", text, tmp_path)


def test_quantised_smollm2_answers_through_a_split(pd, tmp_path):
    folder = snapshot()
    plain = convert(folder, tmp_path / "f32.gguf", "smollm")
    path = quantise(plain, tmp_path / "smollm2.gguf", "Q4_K_M")
    plain.unlink()

    question = "What is the capital of France?"
    split = ["--prefill", "cpu:0", "--decode", "cpu:1"]
    result = pd("run", path, question, *split, "-n", 100, "--temperature", 0)
    assert "Paris" in result["text"]
    assert result["finish_reason"] == "stop"
    assert [part["device"] for part in result["plan"]] == ["cpu:0", "cpu:1"]
    chat = json.dumps([{"role": "user", "content": question}])
    assert result["prompt_ids"] == pd("tokenize", folder, chat, "--chat")["ids"]

    text = styles.mixed_text(100_000, seed=5).encode()
    ours, expected = (pd("tokenize", model, "--file", "-", stdin=text) for model in (path, folder))
    assert ours == expected
