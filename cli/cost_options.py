"""The options that `kvspan plan` and `kvspan replay` share: a device, a deployment, objectives."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ..core.documents import overlay
from ..core.errors import ConfigError
from ..core.settings import Settings, load_settings, parse_settings

_PANEL = "With the cost model"
# Planning uses no secret, so the variables that a file takes them from need not be set.
_NO_SECRETS = {"router": dict.fromkeys(("api_key", "admin_token", "producer_token"), "unused")}


def cost_option(help: str, **limits: Any) -> Any:
    """Return an option that --help lists among those of the cost model."""
    return Option(help=help, rich_help_panel=_PANEL, **limits)


Gpu = Annotated[str | None, cost_option("The device: a100, h100, h200, b200 or spark.")]
ProfileFile = Annotated[
    Path | None, cost_option("In place of --gpu: the output of `kvspan bench engine --json`.")
]
FirstTokenMs = Annotated[float | None, Option(help="The objective for the time to first token.")]
PerTokenMs = Annotated[
    float | None, Option(help="The objective for a request's mean time per token.")
]


def check_positive(option: str, value: float | None) -> None:
    if value is not None and not 0 < value < math.inf:
        raise ConfigError(f"{option}: expected a number above 0, got {value:g}")


def read_settings(file: Path | None, options: Mapping[str, Any]) -> Settings:
    """Read a deployment's YAML, if there is one, under the options that are not None."""
    try:
        if file:
            return load_settings(file, overlay(_NO_SECRETS, drop_unset(options)))
        return parse_settings(drop_unset(options), "options")
    except ConfigError as error:
        raise ConfigError(_keys_to_flags(str(error))) from None


def drop_unset(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return nested options without those that are None, and without empty sections."""
    kept = {}
    for key, value in options.items():
        if isinstance(value, Mapping):
            value = drop_unset(value) or None
        if value is not None:
            kept[key] = value
    return kept


def _keys_to_flags(message: str) -> str:
    """Replace the settings keys in an error, such as decode.block_size, by the commands' flags."""

    def to_flag(match: re.Match[str]) -> str:
        return "--" + match[1].removeprefix("decode.").replace("_", "-")

    return re.sub(r"\boptions: (decode\.\w+|dtype)(?=: )", to_flag, message)
