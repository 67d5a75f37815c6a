"""lm-evaluation-harness scores small tasks through /v1/completions as through transformers."""

import json

import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from servers import KEY, serving
from smollm2 import snapshot

QUESTIONS = [
    ("The capital of France is", ["Lyon", "Paris", "the river Seine"], 1),
    ("Water freezes at a temperature of", ["zero degrees Celsius", "a hundred metres"], 0),
    ("A week has", ["nine days", "twelve days", "seven days"], 2),
    ("Tides are caused mostly by the", ["moon", "fish of Århus"], 0),
    ("Seventeen times three is", ["fifty-one", "forty-one", "three"], 0),
]
KINDS = {
    "multiple_choice": {"doc_to_choice": "choices", "doc_to_target": "right"},
    "loglikelihood": {"doc_to_target": " {{choices[right]}}"},
    "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "{{start}} {{choices[right]}}"},
    "generate_until": {
        "doc_to_target": "{{choices[right]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "do_sample": False},
    },
}


def leaves(nested):
    if isinstance(nested, list | tuple):
        return [leaf for one in nested for leaf in leaves(one)]
    return [nested]


def test_each_kind_of_task(pd, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    folder = snapshot()
    rows = [dict(zip(("start", "choices", "right"), one, strict=True)) for one in QUESTIONS]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    files = {"data_files": {"test": str(tmp_path / "rows.json")}, "cache_dir": str(tmp_path)}
    for kind, settings in KINDS.items():
        task = {"task": kind, "output_type": kind, "dataset_path": "json", "test_split": "test"}
        task |= {"dataset_kwargs": files, "doc_to_text": "start"} | settings
        (tmp_path / f"{kind}.yaml").write_text(json.dumps(task))

    def evaluate(kind, /, **arguments):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        return lm_eval.simple_evaluate(
            kind, arguments, list(KINDS), task_manager=tasks, device="cpu", bootstrap_iters=0
        )

    theirs = evaluate("hf", pretrained=str(folder), dtype="float32")
    with serving(pd, folder, "--device", "cpu") as server:
        ours = evaluate(
            "local-completions", model=str(folder), base_url=f"{server.url}/v1/completions"
        )
    for kind in KINDS:
        replies = [leaves([one["resps"] for one in by["samples"][kind]]) for by in (ours, theirs)]
        assert len(replies[0]) >= len(QUESTIONS)
        assert replies[0] == pytest.approx(replies[1], abs=0.03), kind
        assert ours["results"][kind] == pytest.approx(theirs["results"][kind], rel=0.01), kind
