"""The engine and huggingface_hub share one cache, whichever of them fills it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub as hub
import pytest
from smollm2 import SMOLLM2, snapshot
from tokenizers import Tokenizer

FILES = ["special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]
TEXT = "The capital of France is"


@pytest.fixture(scope="module")
def one_main():
    """The engine asks the API for the commit, and `hf_hub_download` reads a file's headers."""
    listed = hub.model_info(SMOLLM2, revision="main").sha
    served = hub.get_hf_file_metadata(hub.hf_hub_url(SMOLLM2, "tokenizer.json")).commit_hash
    if listed != served:
        pytest.skip(f"this hub's API says that main is {listed[:7]}, but it serves {served[:7]}")


def tokenize(pd, cache, model=SMOLLM2, **env):
    return pd("tokenize", model, TEXT, "--no-special", env={"HF_HUB_CACHE": cache, **env})["ids"]


def expected_ids(cache):
    path = hub.hf_hub_download(SMOLLM2, "tokenizer.json", cache_dir=cache, local_files_only=True)
    return Tokenizer.from_file(path).encode(TEXT, add_special_tokens=False).ids


def layout(cache):
    """Each link's target and each file's content, in the folders that both tools use."""
    return {
        path.relative_to(cache): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for folder in ("blobs", "refs", "snapshots")
        for path in cache.glob(f"models--*/{folder}/**/*")
        if not path.is_dir()
    }


def fill_by_snapshot(cache):
    return snapshot(FILES, cache_dir=cache)


def fill_by_file(cache):
    for name in FILES:
        hub.hf_hub_download(SMOLLM2, name, cache_dir=cache)


def fill_by_transformers(cache):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(SMOLLM2, cache_dir=cache)


@pytest.mark.usefixtures("one_main")
def test_python_reads_what_the_engine_downloads(pd, tmp_path):
    assert tokenize(pd, tmp_path) == expected_ids(tmp_path)
    scan = hub.scan_cache_dir(tmp_path)
    assert scan.warnings == []
    (repository,) = scan.repos
    assert repository.repo_id == SMOLLM2
    assert sorted(file.file_name for file in repository.refs["main"].files) == FILES
    for name in FILES:
        assert hub.hf_hub_download(SMOLLM2, name, cache_dir=tmp_path, dry_run=True).is_cached


@pytest.mark.usefixtures("one_main")
def test_both_lay_the_cache_out_alike(pd, tmp_path):
    tokenize(pd, tmp_path / "ours")
    fill_by_snapshot(tmp_path / "theirs")
    assert len(layout(tmp_path / "ours")) == 2 * len(FILES) + 1
    assert layout(tmp_path / "ours") == layout(tmp_path / "theirs")


@pytest.mark.parametrize("fill", [fill_by_snapshot, fill_by_file, fill_by_transformers])
def test_the_engine_reads_what_python_downloads(pd, tmp_path, fill):
    fill(tmp_path)
    before = layout(tmp_path)
    assert tokenize(pd, tmp_path, HF_HUB_OFFLINE=1) == expected_ids(tmp_path)
    assert tokenize(pd, tmp_path, SMOLLM2.lower(), HF_HUB_OFFLINE=1) == expected_ids(tmp_path)
    assert layout(tmp_path) == before


@pytest.mark.usefixtures("one_main")
@pytest.mark.parametrize("fill", [fill_by_snapshot, fill_by_file, fill_by_transformers])
def test_the_engine_fetches_nothing_again(pd, tmp_path, fill):
    fill(tmp_path)
    before = layout(tmp_path)
    assert tokenize(pd, tmp_path) == expected_ids(tmp_path)
    assert layout(tmp_path) == before


def test_a_snapshot_that_python_left_half_fetched_is_not_whole(pd, tmp_path):
    snapshot(["tokenizer.json"], cache_dir=tmp_path)
    error = pd.error("tokenize", SMOLLM2, TEXT, env={"HF_HUB_CACHE": tmp_path, "HF_HUB_OFFLINE": 1})
    assert "tokenizer_config.json is missing" in error
    assert tokenize(pd, tmp_path) == expected_ids(tmp_path)


@pytest.mark.usefixtures("one_main")
def test_the_engine_waits_for_pythons_lock(pd, tmp_path):
    blob = (fill_by_snapshot(tmp_path) / "tokenizer.json").resolve()
    blob.unlink()
    lock = tmp_path / ".locks" / blob.parents[1].name / f"{blob.name}.lock"
    with ThreadPoolExecutor(1) as pool:
        with hub.utils.WeakFileLock(lock):
            ids = pool.submit(tokenize, pd, tmp_path)
            with pytest.raises(TimeoutError):
                ids.result(timeout=3)
            assert not blob.exists()
        assert ids.result() == expected_ids(tmp_path)


@pytest.mark.parametrize("variable", ["HF_HOME", "XDG_CACHE_HOME", "HOME"])
def test_both_look_in_the_same_folder(pd, tmp_path, monkeypatch, variable):
    for name in ("HF_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    script = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    folder = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    assert f"{folder};" in pd.error("tokenize", SMOLLM2, TEXT, env={"HF_HUB_OFFLINE": 1})
