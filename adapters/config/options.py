"""Every setting that a user can give, and how text from a flag or a variable becomes its value."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from decimal import Decimal
from typing import Annotated, Any, NamedTuple, get_args, get_origin

from rlmlog.core.errors import BadSettings
from rlmlog.core.settings import RECORDED_KEYS, RUN_DEFAULTS, ModelSpec, Settings, Spelling, setting


@dataclass(frozen=True)
class Route:
    """A model's own address, the variable that holds the key for it, and its further headers."""

    base_url: str | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _RoutedModel(Route, ModelSpec):
    pass


@dataclass(frozen=True, kw_only=True)
class AllSettings(Settings):
    """With those that may hold secrets, and so are never recorded."""

    models: Annotated[dict[str, _RoutedModel], Spelling.NAMES] = setting(  # type: ignore[assignment]
        {}, "Further models that children may ask for."
    )
    base_url: str | None = setting(None, "The server, if not the provider's own. Its key is RLMLOG_API_KEY.")
    headers: dict[str, str] = setting({}, "Further headers of each request, as JSON.")
    pass_env: tuple[str, ...] = setting((), "Further environment variables that kernels get.")
    mcp_servers: dict[str, dict[str, Any]] = setting({}, "MCP servers by name, as JSON.")


class Option(NamedTuple):
    """One setting, as its type says it is written."""

    key: str
    help: str
    recorded: bool
    is_list: bool
    is_table: bool
    is_number: bool
    is_path: bool
    is_prose: bool

    def value(self, given: Any, base: str) -> Any:
        """The value of what was written in the folder `base`. One of the wrong type is left for the model to refuse."""
        value = self._parse(given.strip()) if isinstance(given, str) and not self.is_prose else given
        if not self.is_path:
            return value
        return [_absolute(path, base) for path in value] if isinstance(value, list | tuple) else _absolute(value, base)

    def _parse(self, text: str) -> Any:
        if (self.is_list or self.is_table) and text.startswith(("[", "{")):
            try:
                return json.loads(text)
            except (ValueError, RecursionError):
                raise BadSettings(
                    f"{self.key} starts like JSON but is not valid: separate its items with commas"
                ) from None
        if self.is_list:
            return [item.strip() for item in text.split(",") if item.strip()]
        return None if self.is_number and text.lower() == "none" else text


def _absolute(path: Any, base: str) -> Any:
    given = isinstance(path, str | os.PathLike)
    return os.path.abspath(os.path.join(base, os.path.expanduser(path))) if given else path


def _parts(annotation: Any) -> Iterator[Any]:
    """The types and marks in an annotation, down to the items of a list but not into a table."""
    yield get_origin(annotation) or annotation
    if get_origin(annotation) is not dict:
        for argument in get_args(annotation):
            yield from _parts(argument)


def _options() -> Iterator[Option]:
    for one in fields(AllSettings):
        if description := one.metadata.get("description"):
            parts, default = set(_parts(one.type)), RUN_DEFAULTS.get(one.name, one.default)
            yield Option(
                one.name,
                f"{description} [{str(default).lower()}]" if isinstance(default, int | str) else description,
                recorded=one.name in RECORDED_KEYS,
                is_list=tuple in parts or Spelling.NAMES in parts,
                is_table=dict in parts,
                is_number=not parts.isdisjoint({int, float, Decimal}),
                is_path=Spelling.PATH in parts,
                is_prose=Spelling.PROSE in parts,
            )


OPTIONS = {option.key: option for option in _options()}
