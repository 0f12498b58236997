"""A hash of the code that a method and its network run, so that an edit never finds the result from before it."""

import ast
import inspect
import textwrap
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType

from domaingen.cli import INSTALLED
from domaingen.storage import digest

PACKAGE = Path(__file__).resolve().parent
SCRIPTS = PACKAGE if INSTALLED else PACKAGE.parent
SHARED = (PACKAGE / "method.py", PACKAGE / "networks/network.py", PACKAGE / "networks/layers.py")
PLUMBING = ("cli", "errors", "hardware", "options", "storage")  # in the wheel they lie beside the scripts


class _WithoutProse(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise()


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


@cache
def fingerprint(*roots: object) -> str:
    """It follows names from `roots` through the scripts. Comments, messages and presets do not count."""
    texts, seen, waiting = set[str](), set[int](), list(roots)
    while waiting:
        if id(found := waiting.pop()) in seen:
            continue
        seen.add(id(found))
        if isinstance(found, partial | staticmethod):
            waiting.append(found.func if isinstance(found, partial) else found.__func__)
        elif isinstance(found, type):
            waiting += [member for parent in found.__mro__ for member in vars(parent).values() if callable(member)]
        elif isinstance(found, FunctionType):
            path = Path(found.__code__.co_filename).resolve()
            if path.is_file() and (path in SHARED or (path.parent == SCRIPTS and path.stem not in PLUMBING)):
                texts.add(ast.unparse(_WithoutProse().visit(ast.parse(textwrap.dedent(inspect.getsource(found))))))
                used = {name: found.__globals__[name] for name in _names(found.__code__) & set(found.__globals__)}
                waiting += filter(callable, used.values())
                constants = {f"{name} = {value!r}" for name, value in used.items() if name.isupper()}
                texts |= {text for text in constants if " at 0x" not in text and "Path(" not in text}
    return digest(sorted(texts))
