"""Hashes of source code, so that nothing that was stored before an edit passes for a result after it.

A file counts as its text without comments and docstrings, and it brings in the files that it imports.
"""

import ast
import io
import sys
import tokenize
import uuid
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import decode_source
from pathlib import Path

from domaingen.storage import digest

PACKAGE = Path(__file__).resolve().parent
# These compute no pixel and no feature, so an edit to them empties no cache.
PLUMBING = {f"domaingen/{name}.py" for name in ("cli", "errors", "fingerprint", "hardware", "options", "storage")}


# A notebook may go on running a file as it was when it was imported.
AS_IMPORTED = {path: path.read_bytes() for path in [*PACKAGE.rglob("[!.]*.py"), *PACKAGE.parent.glob("[!.]*.py")]}


def without_comments(source: str) -> str:
    """It cuts the text itself, because tokens and syntax trees differ between versions of Python."""
    lines = source.split("\n")
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    for node in statements(parse(source)):
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        if is_docstring and lines[node.lineno - 1].lstrip().startswith(('"', "'", 'r"')):
            for row in range(node.lineno - 1, node.end_lineno or node.lineno):
                lines[row] = ""
    return "\n".join(line.rstrip() for line in lines if line.strip())


@cache
def parse(source: str) -> ast.Module:
    return ast.parse(source)


def statements(node: ast.AST) -> Iterator[ast.stmt]:
    """All that are nested in `node`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.expr):
            yield from statements(child)


@cache
def source_hash(source: bytes) -> str:
    return digest(without_comments(decode_source(source)))


@cache
def file_hash(path: Path) -> str:
    """Where it is not known which code is running, the hash is new, and so matches nothing that is stored."""
    if not path.is_file():
        return uuid.uuid4().hex
    source = path.read_bytes()
    if source_hash(source) != source_hash(AS_IMPORTED.setdefault(path, source)):
        return uuid.uuid4().hex
    return source_hash(source)


def imported_modules(source: str, package: list[str]) -> Iterator[list[str]]:
    """The parts of each name that a file of this package may import. What only its own command needs is left out."""
    tree = parse(source)
    commands = [node for node in tree.body if isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)]
    skipped = {statement for node in commands for statement in statements(node)}
    for node in statements(tree):
        if node in skipped:
            continue
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        if isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else []
            module = start + (node.module.split(".") if node.module else [])
            yield from ([*module, alias.name] for alias in node.names)


@cache
def files_of(module: str) -> dict[str, Path]:
    """The file of a loaded module and all that it imports, by name. Installed libraries are not followed."""
    start = Path(getattr(sys.modules.get(module), "__file__", None) or f"({module})").resolve()
    home = start.parents[module.count(".") + (start.name == "__init__.py")]
    is_installed = any(home.glob("*.dist-info"))
    found = {start.relative_to(home).as_posix(): start}
    waiting = list(found) if start.is_file() else []
    while waiting:
        name = waiting.pop()
        for parts in imported_modules(decode_source(found[name].read_bytes()), name.split("/")[:-1]):
            is_ours = parts[0] == PACKAGE.name
            if is_installed and not is_ours and parts[0] != module.split(".")[0]:
                continue
            folder = PACKAGE.parent if is_ours else home
            for length in range(1, len(parts) + 1):
                stem = "/".join(parts[:length])
                for candidate in (f"{stem}.py", f"{stem}/__init__.py"):
                    if candidate not in found and (folder / candidate).is_file():
                        found[candidate] = folder / candidate
                        waiting.append(candidate)
    return found


def modules_of(kind: type) -> list[str]:
    """Those that define a class and its parents, apart from PyTorch's and Python's own."""
    modules = dict.fromkeys(parent.__module__ for parent in kind.__mro__)
    return [name for name in modules if name.split(".")[0] not in ("torch", "builtins")]


def code_of(modules: Iterable[str]) -> dict[str, str]:
    """The hash of each file that these modules can execute."""
    files = {name: path for module in modules for name, path in files_of(module).items()}
    return {name: file_hash(path) for name, path in sorted(files.items())}


def cache_key(module: str, *other_files: str) -> str:
    """For what a module computes, with the help of some files of the package that it does not import."""
    paths = [path for name, path in files_of(module).items() if name not in PLUMBING]
    paths += [PACKAGE / name for name in other_files]
    return digest(sorted(map(file_hash, paths)))


def read_code_again() -> None:
    """A command reads the code once. A notebook runs many commands, and its files may change between them."""
    file_hash.cache_clear()
    files_of.cache_clear()
