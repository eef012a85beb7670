"""The `imports` setting: runs the user's Python files, so that their parts get registered."""

from __future__ import annotations

import importlib.util
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from types import ModuleType

from data_io import storage
from detectors.errors import InputError
from detectors.source_text import SOURCE


def import_files(locations: Iterable[str | os.PathLike[str]]) -> None:
    """Each becomes a module that is named by its stem.

    It may import the files beside it and those before it.
    """
    for uri in map(storage.locate, locations):
        if storage.suffix(uri) != ".py":
            raise InputError(f"imports takes Python files, such as imports=[mine.py], and not {uri}.")
        text, name = storage.read_text(uri), storage.stem(uri)
        if name not in sys.modules or vars(sys.modules[name]).get(SOURCE) != text:
            _run(uri, name, text)


def _run(uri: str, name: str, text: str) -> None:
    earlier = sys.modules.get(name)
    if not (earlier and SOURCE in vars(earlier)):
        taken = vars(earlier).get("__file__", "") if earlier else (spec := _spec(name)) and (spec.origin or uri)
        if taken is not None and taken != uri:
            raise InputError(f"{uri} has the name of the module {name}, which it would hide. Rename the file.")
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({"__file__": uri, SOURCE: text})
    linecache.cache[uri] = len(text), None, text.splitlines(keepends=True), uri  # for tracebacks
    sys.path.append(folder := storage.parent(uri))
    try:
        exec(compile(text, uri, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == uri]
        where = f"{uri}, line {lines[-1]}" if lines else uri
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise InputError(f"{where}: {cause}") from error
    finally:
        sys.path.remove(folder)


def _spec(name: str) -> importlib.machinery.ModuleSpec | None:
    return importlib.util.find_spec(name) if name.isidentifier() else None
