"""Model downloads, from a hub on loopback."""

import pickle
import shutil
from importlib import import_module

import pytest
from huggingface_hub import constants

from metacloak import DownloadError, hub, mini
from metacloak.diffusion.inventory import list_cached_models
from metacloak.diffusion.model_directory import list_networks
from metacloak.diffusion.model_files import open_model_files, select_no_parts, select_vae

TQDM_MODULE = import_module("huggingface_hub.utils.tqdm")  # the attribute is the class
REPOSITORY = "owner/model"
VAE_WEIGHTS = "vae/diffusion_pytorch_model.safetensors"


def fetch_model(select_parts=list_networks):
    with open_model_files(REPOSITORY, select_parts) as source:
        return source.directory


def test_cached_model_needs_no_request_after_new_commit(server, monkeypatch, capsys):
    monkeypatch.setattr(hub, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(TQDM_MODULE, "HF_HUB_DISABLE_PROGRESS_BARS", False)
    first = server.add_commit(REPOSITORY, mini.MODEL)
    assert fetch_model() == first
    assert "safetensors: 100%" in capsys.readouterr().err
    server.add_commit(REPOSITORY, mini.SECOND)
    server.requests.clear()
    assert fetch_model(select_no_parts) == fetch_model() == first
    assert not server.requests
    assert capsys.readouterr() == ("", "")


def test_partial_snapshot_is_completed_at_its_own_commit(server):
    first = server.add_commit(REPOSITORY, mini.MODEL)
    fetch_model(select_vae)
    server.add_commit(REPOSITORY, mini.SECOND)
    assert fetch_model() == first
    assert server.list_downloads().count(VAE_WEIGHTS) == 1


@pytest.mark.parametrize("is_deleted", [True, False])
def test_latest_commit_replaces_one_that_cannot_be_completed(server, is_deleted):
    first = server.add_commit(REPOSITORY, mini.MODEL)
    fetch_model(select_no_parts)
    second = server.add_commit(REPOSITORY, mini.SECOND)
    del server.commits[REPOSITORY][first.name][VAE_WEIGHTS]
    if is_deleted:
        del server.commits[REPOSITORY][first.name]
    assert fetch_model() == fetch_model(select_no_parts) == second


def test_offline_load_skips_main_snapshot_without_weights(server, monkeypatch):
    complete = shutil.copytree(mini.MODEL, server.add_commit(REPOSITORY, {}))
    latest = server.add_commit(REPOSITORY, {})
    shutil.copytree(mini.MODEL, latest, ignore=shutil.ignore_patterns("*.safetensors"))
    (latest.parents[1] / "refs").mkdir()
    (latest.parents[1] / "refs/main").write_text(latest.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch_model() == complete
    assert list_cached_models() == {REPOSITORY: True}


@pytest.mark.parametrize("name", ["tokenizer/tokenizer.json", "unet/config.json"])
def test_missing_config_is_downloaded_again(server, name):
    server.add_commit(REPOSITORY, mini.MODEL)
    (fetch_model(select_no_parts) / name).unlink()
    assert (fetch_model(select_no_parts) / name).is_file()


@pytest.mark.parametrize("name", [VAE_WEIGHTS, "tokenizer/tokenizer_config.json"])
def test_corrupt_download_is_not_cached(server, name):
    server.add_commit(REPOSITORY, mini.MODEL)
    expected = (mini.MODEL / name).read_bytes()
    server.overrides = {name: bytes(len(expected)) if name == VAE_WEIGHTS else b"<html>"}
    with pytest.raises(DownloadError, match="size or SHA-256"):
        fetch_model(select_vae)
    server.overrides = {}
    assert (fetch_model(select_vae) / name).read_bytes() == expected


def test_observer_receives_bytes_while_bars_are_disabled(server, monkeypatch):
    monkeypatch.setattr(TQDM_MODULE, "HF_HUB_DISABLE_PROGRESS_BARS", True)
    server.add_commit(REPOSITORY, mini.MODEL)
    events, size = [], (mini.MODEL / VAE_WEIGHTS).stat().st_size
    with hub.observe_downloads(lambda *event: events.append(event)):
        fetch_model(select_vae)
    assert events[-1] == (size, size)
    fetch_model()
    assert events[-1] == (size, size)


def test_download_error_keeps_type_and_hint_across_processes(server):
    with pytest.raises(DownloadError) as caught:
        fetch_model()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert "hf auth login" in copy.hint


def test_stalled_listing_times_out(server, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.1)
    server.overrides = {REPOSITORY: None}
    with pytest.raises(DownloadError, match="ReadTimeout"):
        fetch_model()
