"""YAML, read as text: pydantic and the label readers decide what is a number."""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import islice
from typing import Any

import yaml

from data_io import storage
from detectors.errors import InputError

MAX_REPEATED_TOKENS = 1_000_000


class _TextLoader(yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in ("", "~", "null") else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.YAMLError(f"the key {key.value} is written twice, again at line {key.start_mark.line + 1}")
            seen.add(key.value)
        return mapping


def parse_yaml(text: str) -> Any:
    """Every scalar stays text but null,
    so that a class named `no` is not False and `010` is not eight.
    """
    with suppress(RecursionError):
        value = yaml.load(text, _TextLoader)
        # An alias costs nothing to parse, but whoever walks the value meets it in full each time.
        if next(islice(json.JSONEncoder().iterencode(value), 2 * len(text) + MAX_REPEATED_TOKENS, None), None) is None:
            return value
    raise yaml.YAMLError("it is nested too deeply, or its aliases repeat too much")


def read_mapping(uri: str) -> dict[str, Any]:
    try:
        value = parse_yaml(storage.read_text(uri))
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise InputError(f"{uri} is not valid YAML: {detail}") from None
    if not isinstance(value, dict):
        raise InputError(f"{uri} must hold `key: value` lines.")
    return {str(key): item for key, item in value.items()}
