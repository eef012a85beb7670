"""Hashes that name stored things by their inputs, which include the code that made them."""

from __future__ import annotations

import ast
import hashlib
import json
from functools import cache
from pathlib import Path

from detectors.structures import Array

ROOT = Path(__file__).parents[1]
PACKAGES = ("data_io", "detectors", "ray_jobs")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def array_digest(array: Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()[:16]


@cache
def code_digest(*modules: str, follow_imports: bool = True) -> str:
    """Covers those of the modules that are satdet's, and what they import of it. Comments and layout don't count."""
    found: dict[str, str] = {}
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module not in found and (parsed := _parse(module)):
            found[module], imported = parsed
            waiting += imported if follow_imports else []
    return digest(found)


@cache
def _parse(module: str) -> tuple[str, list[str]] | None:
    """A module's normalised text, and the names of what may be modules among its imports."""
    path = ROOT.joinpath(*module.split(".")).with_suffix(".py")
    if module.partition(".")[0] not in PACKAGES or not path.is_file():
        return None
    tree, imported = ast.parse(path.read_bytes()), []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            imported += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return ast.unparse(tree), imported
