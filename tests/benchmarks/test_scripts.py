import runpy
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

REPOSITORY = Path(__file__).parents[2]
SCRIPTS = sorted([*REPOSITORY.glob("benchmarks/*.py"), *REPOSITORY.glob("tools/**/*.py")])


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: str(path.relative_to(REPOSITORY)))
def test_script_imports_and_has_docstring(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    monkeypatch.setitem(sys.modules, "dlib", Mock())  # in no extra
    assert runpy.run_path(str(path))["__doc__"]
