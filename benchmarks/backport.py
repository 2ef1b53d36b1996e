"""Copy the repository to DIRECTORY, converted to run on Python 3.12, as many GPU images require.

Use the copy with `PYTHONPATH=DIRECTORY/src`. This script itself runs on Python 3.12.
"""

import argparse
import ast
import re
import shutil
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
STRICT_FUNCTION_NAMES = "batched", "map"
"""Their keyword `strict` is newer than Python 3.12."""


def convert_source(source: str) -> str:
    """Return `source` with lazy annotations, and without the syntax and keywords of Python 3.14."""
    source = re.sub(r"(?m)^(\s*except )([\w.]+(?:, [\w.]+)+):", r"\1(\2):", source)
    module = ast.parse(source)
    for node in ast.walk(module):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in STRICT_FUNCTION_NAMES:
            node.keywords = []
    index = 0 if ast.get_docstring(module) is None else 1
    module.body.insert(index, ast.ImportFrom("__future__", [ast.alias("annotations")], 0))
    return ast.unparse(module)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIRECTORY")
    directory = parser.parse_args().directory
    for name in "src", "tests", "benchmarks":
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY / name, directory / name, ignore=ignore)
        for path in (directory / name).rglob("*.py"):
            path.write_text(convert_source(path.read_text()))
    project_path = Path(shutil.copy(REPOSITORY / "pyproject.toml", directory))
    version = tomllib.loads(project_path.read_text())["project"]["version"]
    metadata_path = directory / "src" / f"metacloak-{version}.dist-info" / "METADATA"
    metadata_path.parent.mkdir()
    metadata_path.write_text(f"Metadata-Version: 2.1\nName: metacloak\nVersion: {version}\n")


if __name__ == "__main__":
    main()
