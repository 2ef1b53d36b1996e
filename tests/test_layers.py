"""Imports point down the layers of docs/architecture.md, and no modules import each other."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import metacloak

LAYERS = [
    {"errors", "progress", "mini"},
    {"files", "formatting", "registry", "dependencies"},
    {"cache", "hub", "config"},
    {"imaging"},
    {"diffusion", "faces"},
    {"cloak"},
    {"metrics", "purifiers"},
    {"cost", "plugins"},
    {"protection"},
    {"evaluation", "advice"},
    {"auditing", "cluster"},
    {"benchmarking", "checking", "doctor", "demo"},
    {""},
    {"web"},
    {"cli"},
    {"__main__"},
]
PACKAGE_DIRECTORY = Path(metacloak.__file__).parent


def read_import_graph():
    """Return the modules that each module imports, at any depth, relative to the package."""
    paths = {
        ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts)
        .removesuffix("__init__")
        .removesuffix("."): path
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported_names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                imported_names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                continue
            for package, _, relative_name in (item.partition(".") for item in imported_names):
                if package == "metacloak":
                    is_module = relative_name in paths
                    graph[name].add(
                        relative_name if is_module else relative_name.rpartition(".")[0]
                    )
    return graph


def test_imports_point_to_lower_layers():
    levels = {package: level for level, layer in enumerate(LAYERS) for package in layer}
    violations = []
    for name, imported_names in read_import_graph().items():
        for imported_name in imported_names:
            source, target = name.partition(".")[0], imported_name.partition(".")[0]
            if source != target and levels[target] >= levels[source]:
                violations.append(f"{name} imports {imported_name}")
    assert violations == []


def test_import_graph_has_no_cycle():
    graph = read_import_graph()
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph) > 100
