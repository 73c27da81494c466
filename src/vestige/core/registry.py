"""Finds payloads, arms, probes and backends: vestige's own, and those that other packages add by entry points."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from typing import Generic, Protocol, TypeVar

from vestige.errors import VestigeError, unknown


class Plugin(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...

    @property
    def order(self) -> int: ...


Kind = TypeVar("Kind", bound=Plugin)


class Registry(Mapping[str, Kind], Generic[Kind]):
    """The plug-ins of one kind, by name. An entry point in the group `vestige.<what>s` names one, or a list of them."""

    def __init__(self, what: str, kind: type[Kind]) -> None:
        self.what, self.kind, self.group = what, kind, f"vestige.{what}s"

    def _own_entry_points(self) -> Iterator[EntryPoint]:
        """Made here and not by the installer, so that vestige also runs from a plain copy of its source."""
        attribute = f"{self.what.upper()}S"
        for module in pkgutil.iter_modules(import_module(self.group).__path__, f"{self.group}."):
            if hasattr(import_module(module.name), attribute):
                yield EntryPoint(module.name, f"{module.name}:{attribute}", self.group)

    def _load(self, entry: EntryPoint) -> list[Kind]:
        try:
            found = entry.load()
        except Exception as error:
            raise VestigeError(f"cannot load the {self.what} plug-in {entry.value}: {error!r}") from error
        plugins = list(found) if isinstance(found, list | tuple) else [found]
        if not all(isinstance(plugin, self.kind) for plugin in plugins):
            raise VestigeError(f"{entry.value} is not a {self.kind.__name__} object, or a list of them")
        return plugins

    @cached_property
    def _plugins(self) -> dict[str, Kind]:
        found: dict[str, Kind] = {}
        for entry in (*self._own_entry_points(), *entry_points(group=self.group)):
            for plugin in self._load(entry):
                if found.setdefault(plugin.name, plugin) is not plugin:
                    raise VestigeError(f"{entry.value} adds the {self.what} {plugin.name!r}, and that name is taken")
        return dict(sorted(found.items(), key=lambda pair: pair[1].order))

    def __getitem__(self, name: str) -> Kind:
        return self._plugins[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._plugins)

    def __len__(self) -> int:
        return len(self._plugins)

    def spelling(self, typed: object) -> str:
        """The registered name for what a user typed. Raises ValueError, for a settings validator."""
        folded = str(typed).strip().lower()
        for name in self:
            if name.lower() == folded:
                return name
        raise ValueError(unknown(self.what, str(typed), self))
