"""The parts that a model can be built from, by kind and name: the bundled ones and the user's."""

from __future__ import annotations

import difflib
import importlib
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

from detectors.errors import InputError
from detectors.source_text import users_text

Kind = Literal["attention", "block", "upsampler", "backbone", "neck", "head", "loss"]
type Factory = Callable[..., Any]


class Part(NamedTuple):
    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name!r}"


class Entry(NamedTuple):
    """What makes a part, and the name of the module that registered it."""

    factory: Factory
    module: str

    @property
    def is_bundled(self) -> bool:
        return self.module.startswith("detectors.")


_entries: dict[Part, Entry] = {}


def register[Made: Factory](kind: Kind, name: str) -> Callable[[Made], Made]:
    """Adds a class or function as a part that settings can name.

    It is called with the arguments in this table. If it also has a parameter named `spec`, it gets
    the `ModelSpec`.

        attention, block   channels           keeps the shape of a feature map
        upsampler          channels           doubles its height and width
        backbone           bands              returns maps at strides (4,) 8, 16 and 32
        neck               channels           takes and returns such maps
        head               channels, classes  is a `detectors.heads.base.Head`
        loss               predicted, true    takes (n, 4) boxes in pixels, and returns (n,) losses
    """
    if kind not in get_args(Kind):
        raise InputError(f"There is no kind of part named {kind!r}. Use one of {', '.join(get_args(Kind))}.")
    if not re.fullmatch(r"[A-Za-z_][\w-]*", name) or name in ("none", "null", "auto"):
        raise InputError(f"{name!r} cannot name a part. Use letters, digits, - and _, and not none, null or auto.")

    module = sys._getframe(1).f_globals.get("__name__", "__main__")

    def add(factory: Made) -> Made:
        part, entry = Part(kind, name), Entry(factory, module)
        earlier = (_entries if entry.is_bundled else all_parts()).get(part)
        # The same module may register again, as a notebook's cell does each time that it is run.
        if earlier and earlier.module != module:
            raise InputError(f"{earlier.module} has already registered {part}. Choose another name.")
        _entries[part] = entry
        if module in sys.modules:
            users_text(sys.modules[module])  # now, while the file still holds the code that is running
        return factory

    return add


def all_parts() -> dict[Part, Entry]:
    importlib.import_module("detectors.build")  # which registers every bundled part
    return _entries


def look_up(part: Part) -> Entry:
    if part not in all_parts():
        names = [name for kind, name in _entries if kind == part.kind]
        close = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(part.name, names, 1))
        raise InputError(
            f"There is no {part.kind} named {part.name!r}.{close} Use one of {', '.join(names)}, "
            "or pass the file that registers it, as imports=[mine.py]."
        )
    return _entries[part]


def make(kind: Kind, name: str, *arguments: object, **offered: object) -> Any:
    """Calls a part's factory with `arguments`,
    and with those of `offered` that it has parameters for.
    """
    factory = look_up(Part(kind, name)).factory
    wanted = inspect.signature(factory).parameters
    return factory(*arguments, **{key: value for key, value in offered.items() if key in wanted})
