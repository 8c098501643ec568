"""Reads nested keys and values from a YAML file, or from `key=value` on a command line.

Every scalar except null stays a string, which the setting's own type then parses. YAML's implicit
typing would turn `010` into the number 8, and a label or key that reads `no` into False.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from .errors import ConfigError
from .variables import NAME_PATTERN

_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
_MAX_DEPTH = 3  # section.key.label, where a label may have dots of its own
# Inside `{...}` or `[...]`, YAML would take the braces of `${NAME}` for its own. So while it
# parses, they are replaced by two of Unicode's private characters.
_VARIABLE = re.compile(rf"\$\{{({NAME_PATTERN})\}}")
_HIDDEN_VARIABLE = re.compile(rf"\$\ue000({NAME_PATTERN})\ue001")


def read_document(file: Path) -> dict[str, Any]:
    """Read a YAML file. A top-level key may be dotted, such as `decode.tp`."""
    try:
        values = _parse(_decode(file.expanduser().read_bytes()))
        if not isinstance(values, dict | None):
            raise ValueError("expected keys and values, such as `model: NAME`")
        return _nest((values or {}).items())
    except OSError as error:
        raise ConfigError(f"{file}: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:  # RuntimeError: no such user, or endless nesting
        raise ConfigError(f"{file}: {error}") from None


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Read `key=value` strings. A value is literal, unless it is quoted, a {mapping} or null."""
    pairs = []
    try:
        for assignment in assignments:
            key, equals, text = (part.strip() for part in assignment.partition("="))
            if not key or not equals:
                raise ValueError(f"expected key=value, such as decode.tp=2, got {assignment!r}")
            is_yaml = text == "null" or text.startswith(("{", "'", '"'))
            pairs.append((key, _parse(text) if is_yaml else text))
        return _nest(pairs)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"--set: {error}") from None


def read_list(value: Any) -> Any:
    """Turn one string into a list. `--set` leaves `[a, b]` as a string, so parse that form."""
    if not isinstance(value, str):
        return value
    return _parse(value) if value.startswith("[") else [value]


def overlay(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two nested mappings. Where both have a value, `above` wins."""
    merged = dict(below)
    for key, value in above.items():
        if isinstance(value, Mapping) and isinstance(merged.get(key), Mapping):
            merged[key] = overlay(merged[key], value)
        else:
            merged[key] = value
    return merged


def _nest(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Turn pairs with dotted keys into nested mappings."""
    nested: dict[str, Any] = {}
    for key, value in pairs:
        for part in reversed(str(key).split(".", _MAX_DEPTH - 1)):
            value = {part: value}
        _refuse_overlap(nested, value)
        nested = overlay(nested, value)
    return nested


def _refuse_overlap(first: Mapping[str, Any], second: Mapping[str, Any], path: str = "") -> None:
    for key in first.keys() & second.keys():
        if not (isinstance(first[key], Mapping) and isinstance(second[key], Mapping)):
            raise ValueError(f"{path}{key} is given twice")
        _refuse_overlap(first[key], second[key], f"{path}{key}.")


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: not UTF-8; save the file in that encoding") from None


def _parse(text: str) -> Any:
    """Parse YAML. An error gives the line's number but not its text, which may hold a secret."""
    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(^|[:,])[ \xa0]+", lambda run: run[0].replace("\xa0", " "), text)
    text = _VARIABLE.sub("$\ue000\\1\ue001", text)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "'\\t'" in problem:
            problem = "YAML takes spaces here, not a tab"
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(line + problem) from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).splitlines()[0]) from None


class _Loader(yaml.SafeLoader):
    """A YAML loader that leaves scalars as strings, and refuses duplicate keys."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        initial: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
        for initial, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_scalar(self, node: Any) -> str:
        return _HIDDEN_VARIABLE.sub(r"${\1}", str(super().construct_scalar(node)))

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise ValueError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
                seen.add(key.value)
        return node
