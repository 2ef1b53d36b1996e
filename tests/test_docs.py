import re
import shlex
from pathlib import Path

import pytest
import typer

from metacloak import Settings
from metacloak.benchmarking.config import BenchConfig
from metacloak.benchmarking.experiments import list_experiments
from metacloak.benchmarking.grid import read_grid
from metacloak.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def find_in_pages(pattern, flags=re.DOTALL):
    """Return a test parameter for each match of `pattern`, of which there must be some."""
    matches = [
        pytest.param(match, id=page.name)
        for page in PAGES
        for match in re.findall(pattern, page.read_text("utf-8"), flags)
    ]
    assert matches
    return matches


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("code", find_in_pages(r"```python\n(.*?)```"))
def test_python_example_writes_the_files_it_names(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    quoted_names = set(re.findall(r'"([\w.-]+)"', code))
    assert {path.name for path in tmp_path.iterdir()} <= quoted_names
    assert not re.search(r"\b(protect|audit|bench)\(.*, \"", code) or any(tmp_path.rglob("*.png"))


@pytest.mark.parametrize("line", find_in_pages(r"^ {4,}(?:.*&& )?metacloak (.*)", re.MULTILINE))
def test_command_example_parses(line):
    without_global_flags = re.sub(r"^(--plugin \S+ |--verbose )*", "", line)
    name, *arguments = shlex.split(without_global_flags, comments=True)
    context = typer.main.get_command(app).commands[name].make_context(name, arguments)
    assert context.args == []


@pytest.mark.parametrize("text", find_in_pages(r"```toml\n(.*?)```"))
def test_grid_example_has_experiments(text, tmp_path):
    (tmp_path / "grid.toml").write_text(text)
    assert list_experiments(read_grid(tmp_path / "grid.toml")[1], BenchConfig(), miniature=False)


@pytest.mark.parametrize("location", find_in_pages(r"`(\S+\.py)`, `(\w+)`"))
def test_cited_function_exists(location):
    path, name = location
    source = (ROOT / "src/metacloak" / path).read_text("utf-8")
    assert re.search(rf"^ *(def |class )?{name}\b", source, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in list_anchors(target)


def test_algorithm_page_names_every_setting():
    text = (ROOT / "docs/algorithm.md").read_text("utf-8")
    for name, value in Settings().model_dump().items():
        for key in [f"{name}.{key}" for key in value] if isinstance(value, dict) else [name]:
            assert f"`{key}`" in text
