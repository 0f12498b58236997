"""Imports go down only."""

import ast
from graphlib import TopologicalSorter

from helpers import ROOT

SCRIPTS = {path.stem for path in ROOT.glob("*.py")}


def imports():
    paths = [*ROOT.glob("*.py"), *(ROOT / "domaingen").rglob("*.py")]
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    found = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            if isinstance(node, ast.ImportFrom):
                found[name] |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return found


def test_the_root_holds_a_few_scripts():
    assert len(SCRIPTS) <= 13


def test_the_package_never_imports_a_script():
    assert {name: used & SCRIPTS for name, used in imports().items() if "." in name and used & SCRIPTS} == {}


def test_the_source_has_one_statement_a_line():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("benchmarks/*.py"), *(ROOT / "domaingen").rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_packed = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple)
            assert not (is_packed and isinstance(node.value, ast.Tuple)), f"{path}:{node.lineno}"
            assert not isinstance(node, ast.NamedExpr), f"{path}:{node.lineno}"


def test_no_import_is_circular_or_by_name():
    assert "train_er" in TopologicalSorter(imports()).static_order()
    assert not {"importlib", "runpy"} & set().union(*imports().values())
