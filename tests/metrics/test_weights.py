import io
import time

import pytest
import torch
from hub_server import serve_hub

from metacloak import hub
from metacloak.errors import MetricUnavailableError
from metacloak.metrics.weights import fetch_checkpoints, fetch_hub_files

HTML = b"<html>Quota exceeded</html>"


def serialize_checkpoint(checkpoint, is_legacy=False):
    file = io.BytesIO()
    torch.save(checkpoint, file, _use_new_zipfile_serialization=not is_legacy)
    return file.getvalue()


CHECKPOINT = serialize_checkpoint({"weight": torch.ones(3)})


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serve_hub(tmp_path / "hub", monkeypatch) as server:
        yield server


def read_checkpoint(server, directory):
    urls = [f"{server.url}/first.pt", f"{server.url}/second.pt"]
    return (fetch_checkpoints({"weights.pt": urls}, directory) / "weights.pt").read_bytes()


def test_fetch_hub_files_downloads_first_existing_alternative_once(server):
    server.add_commit("owner/repo", {"config.json": b"{}", "b.txt": b"b", "c.txt": b"c"})
    arguments = "owner/repo", ["config.json"], ["a.txt", "b.txt", "c.txt"]
    directory = fetch_hub_files(*arguments)
    assert server.list_downloads() == ["config.json", "b.txt"]
    server.requests.clear()
    assert fetch_hub_files(*arguments) == directory
    assert not server.requests
    with pytest.raises(MetricUnavailableError, match=r"has no absent\.json"):
        fetch_hub_files("owner/repo", ["absent.json"])


@pytest.mark.parametrize("response", [HTML, CHECKPOINT[:-40], b"", 500], ids=range(4))
def test_invalid_response_is_not_cached(server, tmp_path, response):
    server.overrides = {".pt": response}
    with pytest.raises(MetricUnavailableError, match=r"weights\.pt"):
        read_checkpoint(server, tmp_path / "weights")
    assert not list(tmp_path.glob("weights/*"))
    server.overrides = {"first.pt": response, "second.pt": CHECKPOINT}
    assert read_checkpoint(server, tmp_path / "weights") == CHECKPOINT


@pytest.mark.parametrize("content", [HTML, CHECKPOINT[:-40], b""], ids=range(3))
def test_invalid_cached_file_is_replaced_once_with_progress(
    server, tmp_path, monkeypatch, capsys, content
):
    monkeypatch.setattr(hub, "PROGRESS_DELAY_SECONDS", 0)
    (tmp_path / "weights.pt").write_bytes(content)
    server.overrides = {".pt": CHECKPOINT}
    assert read_checkpoint(server, tmp_path) == read_checkpoint(server, tmp_path) == CHECKPOINT
    assert len(server.requests) == 1
    assert "weights.pt: 100%" in capsys.readouterr().err


def test_legacy_download_is_converted_for_weights_only(server, tmp_path):
    matrix = torch.arange(12.0).view(3, 4)
    expected = {"view": matrix.T[1:], "list": [matrix, torch.nn.Parameter(matrix.double())]}
    expected["norm"] = torch.nn.BatchNorm1d(2).state_dict()
    server.overrides = {".pt": serialize_checkpoint(expected, is_legacy=True)}
    content = read_checkpoint(server, tmp_path)
    torch.testing.assert_close(torch.load(io.BytesIO(content), weights_only=True), expected)


def test_truncated_or_unsafe_legacy_file_is_rejected(server, tmp_path, unsafe_pickle):
    truncated = serialize_checkpoint(torch.ones(3), is_legacy=True)[:-4]
    for content in truncated, serialize_checkpoint(unsafe_pickle, is_legacy=True):
        (tmp_path / "weights.pt").write_bytes(content)
        with pytest.raises(MetricUnavailableError, match="damaged"):
            read_checkpoint(server, tmp_path)
    assert not unsafe_pickle.marker_path.exists()


def test_stalled_server_times_out(server, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "TIMEOUT_SECONDS", 0.1)
    server.overrides, start_time = {".pt": None}, time.monotonic()
    with pytest.raises(MetricUnavailableError, match="timed out"):
        read_checkpoint(server, tmp_path)
    assert time.monotonic() - start_time < 10
