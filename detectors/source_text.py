"""The source of Python modules, for the hashes that name runs."""

from __future__ import annotations

import ast
import site
import sysconfig
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

PACKAGES = ("data_io", "detectors", "ray_jobs", "satdet")
SOURCE = "__satdet_source__"
"""The attribute of a module from `imports` that holds its text."""
_READ = "__satdet_read__"


def normalised(source: str | bytes) -> str:
    """The source without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            node.body = [line for line in node.body if not _is_docstring(line)]
    return ast.unparse(tree)


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant) and isinstance(line.value.value, str)


def imported_names(source: str, package: str | None) -> Iterator[str]:
    """The full name of everything that the source imports. Some are modules."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def users_text(module: ModuleType) -> str | None:
    """A module's source as it was when first asked for, whatever is edited until it is reloaded.

    None for a module of satdet, of Python or of an installed library.
    """
    values = vars(module)
    if SOURCE in values:
        return str(values[SOURCE])
    file = values.get("__file__") or ""
    libraries = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    if module.__name__.partition(".")[0] in PACKAGES or not file.endswith(".py") or file.startswith(libraries):
        return None
    if _READ not in values or values[_READ][0] is not module.__spec__:  # a reload makes a new spec
        values[_READ] = module.__spec__, Path(file).read_text("utf-8-sig") if Path(file).is_file() else None
    text: str | None = values[_READ][1]
    return text
