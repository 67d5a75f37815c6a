"""/v1/embeddings, through OpenAI's client, against sentence-transformers."""

import json
import shutil

import architectures
import gguf
import gguf_files
import numpy as np
import openai
import pytest
import torch
import transformers
from random_models import save_byte_tokenizer
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from servers import serving
from tokenizers import processors

TEXTS = ["a", " High water is at noon.\n", "Århus, 潮 " * 17, "The end </s> is spelt out."]
CHATML = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
CHATML += "{% if add_generation_prompt %}<assistant>{% endif %}"
# How far a vector may be from the oracle's, over its length. `cpu` keeps KV in f16.
DEVICES = {
    "reference": (["--device", "reference"], 1e-4),
    "cpu": (["--device", "cpu"], 3e-3),
    "split": (["--prefill", "cpu:0", "--decode", "cpu:1"], 3e-3),
    "mlx": (["--device", "mlx"], 1e-4),
}


def save_language_model(folder, family="qwen3", chat_template=None):
    """Its tokenizer ends each text with an end token, as Qwen3-Embedding's does."""
    if family in architectures.RECIPES:
        architectures.save(family, folder)
    else:
        config = transformers.AutoConfig.for_model(family, head_dim=32, **architectures.DENSE)
        model = transformers.AutoModelForCausalLM.from_config(config)
        with torch.no_grad():
            architectures.randomise(model)
        model.save_pretrained(folder)
    tokenizer = save_byte_tokenizer(folder)
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A </s>", special_tokens=[("</s>", 256)]
    )
    ends = dict.fromkeys(["bos_token", "eos_token", "pad_token"], "</s>")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=chat_template, **ends
    ).save_pretrained(folder)
    return folder


def save_embedder(root, mode="lasttoken", after=(Normalize,), options=None, **language_model):
    base = save_language_model(root / "base", **language_model)
    modules = [Transformer(str(base)), Pooling(128, mode), *(make() for make in after)]
    SentenceTransformer(modules=modules, **options or {}).save(str(root / "embedder"))
    return root / "embedder"


def expected(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder)).encode(texts, batch_size=1, **options)


def embedded(server, texts=TEXTS, **options):
    reply = server.client.embeddings.create(model="any", input=texts, **options)
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return np.array([one.embedding for one in reply.data])


def assert_close(ours, theirs, tolerance=3e-3):
    assert ours.shape == theirs.shape
    assert max(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)) < tolerance


def check(pd, folder, device="cpu"):
    flags, tolerance = DEVICES[device]
    with serving(pd, folder, *flags) as server:
        assert_close(embedded(server), expected(folder), tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["lasttoken", "mean"])
def test_each_device(pd, tmp_path, mode, device):
    if device == "mlx" and pd.run("devices", "--json").stdout.count(b'"mlx","available":true') == 0:
        pytest.skip("mlx is not available")
    check(pd, save_embedder(tmp_path, mode), device)


def test_every_pooling_mode_without_normalising(pd, tmp_path):
    folder = save_embedder(tmp_path, Pooling.POOLING_MODES[::-1], after=())
    with serving(pd, folder, "--device", "reference") as server:
        assert_close(embedded(server).reshape(-1, 128), expected(folder).reshape(-1, 128), 1e-4)


@pytest.mark.parametrize("family", ["mistral", "gemma4_text", "granite", "lfm2", "qwen3_next"])
def test_other_families(pd, tmp_path, family):
    check(pd, save_embedder(tmp_path, "mean", after=(), family=family), "reference")


@pytest.mark.parametrize("chat_template", [None, CHATML], ids=["text", "message"])
def test_a_default_prompt_and_size(pd, tmp_path, chat_template):
    options = dict(prompts={"query": "Find: "}, default_prompt_name="query", truncate_dim=48)
    folder = save_embedder(tmp_path, "mean", (), options, chat_template=chat_template)
    with serving(pd, folder) as server:
        assert_close(embedded(server, TEXTS[:3]), expected(folder, TEXTS[:3]))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """In the older spelling that Qwen3-Embedding has. Its chat template goes unused."""
    folder = save_language_model(tmp_path_factory.mktemp("published"), chat_template=CHATML)
    places = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
        for i, (name, path) in enumerate(places.items())
    ]
    pooling = dict(word_embedding_dimension=128, pooling_mode_mean_tokens=False)
    (folder / "1_Pooling").mkdir()
    for name, settings in {
        "modules.json": modules,
        "1_Pooling/config.json": pooling | dict(pooling_mode_lasttoken=True),
        "sentence_bert_config.json": dict(max_seq_length=220, do_lower_case=False),
    }.items():
        (folder / name).write_text(json.dumps(settings))
    return folder


@pytest.fixture(scope="module")
def server(pd, published):
    with serving(pd, published, "--parallel", 4, "--queue", 4) as running:
        yield running
        assert "noon" not in running.errors()


def test_each_form_of_input_and_output(server, published):
    vectors = expected(published)
    ids = transformers.AutoTokenizer.from_pretrained(published)(TEXTS).input_ids
    assert_close(embedded(server), vectors)
    assert_close(embedded(server, encoding_format="float"), vectors)
    assert_close(embedded(server, TEXTS[1]), vectors[1:2])
    assert_close(embedded(server, ids), vectors)
    assert_close(embedded(server, ids[1]), vectors[1:2])
    short = vectors[:, :16] / np.linalg.norm(vectors[:, :16], axis=1, keepdims=True)
    assert_close(embedded(server, dimensions=16), short)
    usage = server.client.embeddings.create(model="any", input=TEXTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))


def test_more_texts_than_the_queue_holds(server, published):
    texts = [f"buoy {number}" for number in range(100)]
    assert_close(embedded(server, texts), expected(published, texts))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "input"),
        ({"input": []}, "cannot be empty"),
        ({"input": ["a", ""]}, "input[1]"),
        ({"input": [["a"]]}, "input[0]"),
        ({"input": [512]}, "outside the model's vocabulary"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a" * 220}, "context_length_exceeded"),
        ({"input": "a" * 300}, "context_length_exceeded"),
        ({"input": "a", "dimensions": 129}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 5}, "truncate_prompt_tokens"),
    ],
)
def test_refusals(server, body, cause):
    reply = server.http.post("/v1/embeddings", json=body)
    assert reply.status_code == 400 and cause in reply.text


def test_an_embedding_model_writes_no_text(pd, server, published):
    with pytest.raises(openai.BadRequestError, match="embedding model"):
        server.client.completions.create(model="any", prompt="a", max_tokens=1)
    assert "embedding model" in pd.error("run", published, "a")
    assert "embedding model" in pd.error(
        "perplexity", published, "--file", published / "config.json"
    )
    assert pd.run("verify", published, "--device", "cpu").returncode == 0


def test_a_language_model_gives_no_embeddings(pd, tmp_path):
    with serving(pd, save_language_model(tmp_path)) as server:
        with pytest.raises(openai.BadRequestError, match="name no pooling"):
            embedded(server)


def test_a_module_that_we_lack_is_refused(pd, tmp_path):
    folder = save_embedder(tmp_path, after=[lambda: Dense(128, 8)])
    assert 'the module "Dense" is not supported' in pd.error("serve", folder)


def test_files_saved_by_another_editor(pd, published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "copy")
    for name in "modules.json", "1_Pooling/config.json":
        (folder / name).write_text((folder / name).read_text() + "\r\n", encoding="utf-16")
    with serving(pd, folder) as server:
        assert_close(embedded(server), expected(published))


@pytest.mark.parametrize("mode", ["mean", "cls", "lasttoken"])
def test_gguf(pd, tmp_path, mode):
    folder = save_embedder(tmp_path, mode)
    pooling = gguf.PoolingType[mode.removesuffix("token").upper()]
    path = gguf_files.convert(tmp_path / "base", tmp_path / "model.gguf", "gpt-2", pooling=pooling)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    with serving(pd, path) as server:
        assert_close(embedded(server, ids), expected(folder))
