"""The compiled extension, which holds the few loops that PyTorch and NumPy run too slowly.

It is built with the package where there is a C compiler. Every caller also works without it.
"""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from potluck.core.errors import InputError

_EXTENSION = f"{__name__}._compiled"


def compiled_kernels() -> ModuleType | None:
    """Return the extension, or None if it was not built or `POTLUCK_KERNELS` is `off`."""
    switch = os.environ.get("POTLUCK_KERNELS") or "on"
    if switch not in ("on", "off"):
        raise InputError(f'POTLUCK_KERNELS is "{switch}", but should be "on" or "off".')
    return _load() if switch == "on" else None


@cache
def _load() -> ModuleType | None:
    return import_module(_EXTENSION) if find_spec(_EXTENSION) else None
