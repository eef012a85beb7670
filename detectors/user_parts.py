"""The user's own parts as values: a hash of their source for a run's name,
and their code for other processes.
"""

from __future__ import annotations

import hashlib
import inspect
import pickle
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from detectors import registry
from detectors.registry import Part
from detectors.source_text import imported_names, normalised, users_text


class UserParts:
    """The parts in a list that the user registered.

    Unpickling this registers them in that process too.

    `files` are the texts of the modules that define them, by file name, each after those that it
    needs.
    """

    def __init__(self, parts: Iterable[Part] = ()) -> None:
        self._entries = {part: entry for part in parts if not (entry := registry.look_up(part)).is_bundled}
        self._modules: list[ModuleType] = []
        self._packed = b""
        self.files: dict[str, str] = {}
        self.names = sorted(self._entries)
        seen: set[int] = set()
        roots = [(sys.modules.get(module), factory) for factory, module in map(self._entries.__getitem__, self.names)]
        texts = [text for pair in roots for root in filter(None, pair) for text in self._sources(root, seen)]
        self.digest = hashlib.sha256(repr(texts).encode()).hexdigest()[:16] if texts else None

    @property
    def paths(self) -> list[str]:
        """The files of the user's modules that lie on this machine."""
        return [module.__file__ for module in self._modules if module.__file__ and Path(module.__file__).is_file()]

    def _sources(self, value: object, seen: set[int]) -> Iterator[str]:
        """Yields the texts that decide what a value does.

        A module of the user's counts whole. Of a script or a notebook, only what the part refers to
        counts.
        """
        if isinstance(value, partial):
            for member in (value.func, *value.args, *value.keywords.values(), list(value.keywords)):
                yield from self._sources(member, seen)
        elif not isinstance(value, type | FunctionType | ModuleType):
            yield _plain(value)
        elif id(value) in seen:
            return
        elif isinstance(value, ModuleType):
            seen.add(id(value))
            if value.__name__ != "__main__" and (text := users_text(value)) is not None:
                for name in filter(sys.modules.__contains__, imported_names(text, value.__package__)):
                    yield from self._sources(sys.modules[name], seen)
                self._modules.append(value)
                self.files[f"{value.__name__}.py"] = text
                yield normalised(text)
        elif value.__module__ != "__main__" and value.__module__ in sys.modules:
            yield f"{value.__module__}.{value.__qualname__}"
            yield from self._sources(sys.modules[value.__module__], seen)
        else:
            seen.add(id(value))
            for member in _referred_to(value):
                yield from self._sources(member, seen)

    def __getstate__(self) -> dict[str, Any]:
        if self._entries and not self._packed:
            import cloudpickle

            for module in self._modules:  # another process could not import them
                cloudpickle.register_pickle_by_value(module)
            self._packed = cloudpickle.dumps(self._entries)
        return {**vars(self), "_entries": {}, "_modules": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._packed:
            registry.all_parts().update(pickle.loads(self._packed))


def _referred_to(value: type | FunctionType) -> Iterator[object]:
    """A class's bases and members, or a function's code, defaults, enclosed values and globals."""
    if isinstance(value, type):
        yield from value.__bases__
        for name, member in vars(value).items():
            if isinstance(member, FunctionType) or not name.startswith("__"):
                yield from (name, getattr(member, "fget", None) or inspect.unwrap(member))
        return
    yield from (value.__defaults__, value.__kwdefaults__, *(cell.cell_contents for cell in value.__closure__ or ()))
    waiting = [value.__code__]
    while waiting:
        code = waiting.pop()
        waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
        yield code.co_code, code.co_names, [each for each in code.co_consts if not isinstance(each, CodeType)]
        yield from (value.__globals__[name] for name in code.co_names if name in value.__globals__)


def _plain(value: object) -> str:
    """Text that changes with the value, and not with its address."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    if isinstance(value, list | tuple):
        return repr(list(map(_plain, value)))
    return repr(value.tolist()) if hasattr(value, "tolist") else repr(value)
