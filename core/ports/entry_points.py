"""Finding the stores, providers and importers that installed packages declare. rlmlog declares its own the same way."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from rlmlog.core.errors import PluginError, RlmlogError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


class Plugins(Generic[T]):
    """The entry points of one group. Each is imported when it is first asked for, and must pass `accepts`."""

    def __init__(self, group: str, accepts: Callable[[object], bool], wanted: str) -> None:
        self._group, self._accepts, self._wanted = group, accepts, wanted
        self._loaded: dict[str, T] = {}

    @functools.cached_property
    def _declared(self) -> dict[str, list["EntryPoint"]]:
        from importlib.metadata import entry_points

        declared: dict[str, list[EntryPoint]] = {}
        for entry in entry_points(group=self._group):
            declared.setdefault(entry.name.lower(), []).append(entry)
        # A plug-in cannot take over one of our names: it would get that provider's keys, or that store's data.
        return {name: [*filter(_is_ours, entries)] or entries for name, entries in declared.items()}

    def names(self) -> list[str]:
        """Those of other packages come first."""
        return sorted(self._declared, key=lambda name: (_is_ours(self._declared[name][0]), name))

    def __contains__(self, name: str) -> bool:
        return name in self._declared

    def __getitem__(self, name: str) -> T:
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def _load(self, name: str) -> T:
        entry, *rivals = self._declared[name]
        what = f"the {self._group} plug-in {name!r} ({entry.value})"
        if others := [rival.value for rival in rivals if rival.value != entry.value]:
            raise PluginError(f"{what} has the same name as {others[0]}: uninstall one of them")
        try:
            loaded: T = entry.load()
        except RlmlogError:
            raise
        except Exception as error:
            raise PluginError(f"{what} cannot be loaded: {error!r:.300}. Repair or uninstall its package") from error
        if not self._accepts(loaded):
            raise PluginError(f"{what} is not {self._wanted}: docs/plugins.md shows one")
        return loaded


def _is_ours(entry: "EntryPoint") -> bool:
    return entry.module.startswith("rlmlog.")
