import json
import shutil
from functools import cache

import pytest
from hub_server import serve_hub
from small_pipelines import build_pipeline


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serve_hub(tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture(scope="session")
def get_pipeline_directory(tmp_path_factory):
    """Return a function that returns the shared directory of `sd1`, `sd2` or `sdxl`."""

    @cache
    def save_pipeline(version):
        directory = tmp_path_factory.mktemp(version)
        build_pipeline(version).save_pretrained(directory)
        return directory

    return save_pipeline


@pytest.fixture
def copy_pipeline(get_pipeline_directory, tmp_path):
    """Return a function that copies a pipeline, and updates one of the copy's JSON files."""

    def copy(version, path="model_index.json", **values):
        directory = shutil.copytree(get_pipeline_directory(version), tmp_path / version)
        config = json.loads((directory / path).read_text())
        (directory / path).write_text(json.dumps(config | values))
        return directory

    return copy
