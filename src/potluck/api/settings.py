"""A recipe's settings, as the keywords of a Python call give them."""

from typing import Any


def as_tables(settings: dict[str, Any]) -> dict[str, Any]:
    """A strategy may be given by its name alone."""
    if isinstance(name := settings.get("strategy"), str):
        return settings | {"strategy": {"name": name}}
    return settings
