"""Expands `${NAME}` in the values of settings, from the environment.

`$${NAME}` stands for the literal text `${NAME}`. Every other `$` is itself.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

NAME_PATTERN = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(\$?)\{{({NAME_PATTERN})\}}")
# A launcher hands its own variables to the head under this prefix, so that a reference to HOME or
# PATH does not change how the head runs.
_LAUNCHER_PREFIX = "KVSPAN_LAUNCHER_"

KeyPath = tuple[Any, ...]


class UnsetVariable(Exception):
    """A value refers to a variable that the environment lacks."""

    def __init__(self, path: KeyPath, name: str) -> None:
        key = ".".join(map(str, path))
        super().__init__(
            f"{key}: the environment variable {name} is not set; "
            f"for the literal text, write $${{{name}}}"
        )
        self.path = path


class Expansion:
    """Expands nested values, and remembers what it has replaced."""

    def __init__(self) -> None:
        # Each expanded value as it was written. Errors show this, as the result may be a secret.
        self.written: dict[KeyPath, str] = {}
        self._variables: dict[str, str] = {}

    def expand(self, value: Any, path: KeyPath = ()) -> Any:
        """Return a copy of `value` with its strings expanded. Raises UnsetVariable."""
        if isinstance(value, Mapping):
            return {key: self.expand(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, str):
            return value
        _warn_of_other_forms(value, path)
        expanded = _REFERENCE.sub(lambda match: self._substitute(match, path), value)
        if expanded != value:
            self.written[path] = value
        return expanded

    def environment_for_head(self) -> dict[str, str]:
        """Return the variables with which another host expands the same values alike."""
        return {_LAUNCHER_PREFIX + name: value for name, value in self._variables.items()}

    def _substitute(self, match: re.Match[str], path: KeyPath) -> str:
        escape, name = match.groups()
        if escape:
            return f"${{{name}}}"
        value = os.environ.get(_LAUNCHER_PREFIX + name, os.environ.get(name))
        if value is None:
            raise UnsetVariable(path, name)
        self._variables[name] = value
        return value


def _warn_of_other_forms(value: str, path: KeyPath) -> None:
    """Warn of `$NAME`, `$(NAME)` or `${NAME:-default}`, which other tools would expand."""
    rest = _REFERENCE.sub("", value)
    if re.fullmatch(r"\$\(?[A-Z_][A-Z0-9_]*\)?", rest) or re.search(r"\$\{.*\}", rest):
        key = ".".join(map(str, path))
        log.warning("%s is taken literally. Only the form ${NAME} is expanded", key)
