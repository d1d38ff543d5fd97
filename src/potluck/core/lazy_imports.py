"""Lets a package offer names whose modules are imported only when a name is first used.

A run then loads only the task and the strategy that its recipe names.
"""

import importlib
from collections import UserDict
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def import_name(package: str, names_by_module: Mapping[str, Collection[str]], name: str) -> Any:
    """Import and return what `package` offers as `name`, for the package's `__getattr__`.

    The keys of `names_by_module` are modules, written without the leading "potluck.".
    """
    for module, names in names_by_module.items():
        if name in names:
            return getattr(importlib.import_module(f"potluck.{module}"), name)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


class LazyClasses(UserDict[str, type[T]]):
    """A mapping from a recipe's words to classes, which imports a class when it is looked up.

    `names` gives, for each word, the name under which `package` offers the class.
    """

    def __init__(self, package: str, names: Mapping[str, Any]) -> None:
        super().__init__(names)
        self._package = package

    def __getitem__(self, key: str) -> type[T]:
        entry: Any = self.data[key]
        if isinstance(entry, str):
            entry = self.data[key] = getattr(importlib.import_module(self._package), entry)
        found: type[T] = entry
        return found
