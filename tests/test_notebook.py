"""The notebook's cells, on the miniature. Colab's dialogs and the installers are mocks."""

import ast
import io
import json
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image, ImageChops

import metacloak.cli
from metacloak import mini

NOTEBOOK = json.loads((Path(__file__).parents[1] / "notebooks/colab.ipynb").read_text("utf-8"))
CODE_CELLS = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]
IMAGE_PATH = mini.SAMPLES / "subject-1" / "1.png"
PYTHON = sys.executable
WHEEL = "metacloak-0.2.0-py3-none-any.whl"


@pytest.fixture
def colab(tmp_path, monkeypatch):
    """Mock Colab's file dialogs, and replace its Python by a script that logs its arguments."""
    colab = SimpleNamespace(uploads=[], downloads=[], log=tmp_path / "log")

    def upload_files():
        for name, content in colab.uploads.pop(0).items():
            Path(name).write_bytes(content)

    executable = tmp_path / "python"
    executable.write_text('#!/bin/sh\necho "$UV_CONSTRAINT$*" >> log\n')
    executable.chmod(0o755)
    files = SimpleNamespace(upload=upload_files, download=colab.downloads.append)
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(files=files))
    monkeypatch.setattr(sys, "executable", str(executable))
    monkeypatch.setenv("UV_CONSTRAINT", "pins-for-colabs-python")
    monkeypatch.chdir(tmp_path)
    return colab


def replace_once(cell, old, new):
    assert cell.count(old) == 1
    return cell.replace(old, new)


@pytest.mark.parametrize("cell", CODE_CELLS, ids=["install", "upload", "protect", "zip", "remove"])
def test_cell_parses_on_colab_python(cell):
    ast.parse(cell, feature_version=(3, 11))  # raises `SyntaxError` for newer syntax


def test_notebook_uses_only_public_names():
    code = "\n".join(CODE_CELLS)
    used_names = set(re.findall(r"(?<!from )\bmetacloak\.(\w+)", code))
    imports = re.findall(r"from metacloak(\S*) import (\w+)", code)
    assert "protect" in used_names and used_names <= set(metacloak.__all__)
    assert set(imports) == {(".cli", name) for name in metacloak.cli.__all__}


def test_cells_protect_download_and_remove_images(colab, capsys, monkeypatch):
    def run_in_process(python, _, __, program, *arguments):
        """This process has the Python that the notebook installs, with torch already imported."""
        assert python == scope["PYTHON"]
        monkeypatch.setattr(sys, "argv", ["-c", *map(str, arguments)])
        exec(program, {})

    install, upload, protect, download, remove = CODE_CELLS
    content = IMAGE_PATH.read_bytes()
    colab.uploads = [{WHEEL: b""}, {"me 'é'.png": content, "cut.png": content[:900], "a.mov": b"v"}]
    protect = replace_once(
        protect, '"sd15", "device": "cuda"', '"mini", "device": "cpu", "steps": 3'
    )
    protect = replace_once(protect, 'VISIBILITY = "medium"', 'VISIBILITY = "low"')
    scope = {}
    exec(install, scope)
    monkeypatch.setattr(sys, "executable", PYTHON)
    assert colab.log.read_text().endswith(f"@ {(scope['WORK_DIR'] / 'wheel' / WHEEL).as_uri()}\n")
    scope["run_command"] = run_in_process
    exec(upload, scope)
    with pytest.raises(RuntimeError, match="Run step 3"):
        exec(download, scope)
    for cell in protect, download, remove:
        exec(cell, scope)

    with zipfile.ZipFile(*colab.downloads) as archive:
        assert archive.namelist() == ["me 'é'.png"]
        protected = Image.open(io.BytesIO(archive.read("me 'é'.png")))
    change = ImageChops.difference(protected, Image.open(IMAGE_PATH).convert("RGB"))
    assert 0 < max(maximum for _, maximum in change.getextrema()) <= 8
    captured = capsys.readouterr()
    for expected in "cut.png (cannot be read", "a.mov (video)", "nothing real", "PSNR", "still on":
        assert expected in captured.out
    assert "Computing the cloak" in captured.err
    exec(replace_once(remove, "= False", "= True"), scope)
    assert not scope["WORK_DIR"].exists()


def test_install_cell_requires_git_address_or_wheel(colab):
    colab.uploads = [{"a.png": b""}]
    with pytest.raises(ValueError, match="Give a git address"):
        exec(CODE_CELLS[0], {})
    scope = {}
    exec(replace_once(CODE_CELLS[0], 'SOURCE = ""', 'SOURCE = " file:///a.git "'), scope)
    log = colab.log.read_text()
    assert "--python 3.14" in log and "pins" not in log
    assert log.endswith("metacloak[heic] @ git+file:///a.git\n")
    with pytest.raises(RuntimeError, match="This step failed"):
        scope["run_command"]("false")
