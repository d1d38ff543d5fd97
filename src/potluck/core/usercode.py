"""Load the classes and functions that a recipe names as `file.py:Name`."""

import ast
import hashlib
import inspect
import shutil
import sys
from functools import partial
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

from potluck.core.errors import InputError, suggest

_MODULE_PREFIX = "potluck_user_"
_local_import_sources: dict[str, bytes] = {}
"""The source of each file that users' code has imported from beside it, by module name."""


def is_built_in(part: object) -> bool:
    """Return whether a strategy or a task is of one of Potluck's classes, and not a user's."""
    return type(part).__module__.startswith("potluck.")


def is_reference(text: str) -> bool:
    """Return whether a text has the form `file.py:Name`."""
    return text.rpartition(":")[0].endswith(".py")


def reference_path(reference: str, root: Path) -> Path:
    """Return the file that `file.py:Name` names. A relative path starts at `root`."""
    return root / Path(reference.rpartition(":")[0]).expanduser()


def load_reference(reference: str, root: Path) -> Any:
    """Return the object that `file.py:Name` names, running the file if that is needed."""
    if not is_reference(reference):
        raise InputError(f"{reference!r} should name a file and something in it: 'file.py:Name'.")
    path, name = reference_path(reference, root), reference.rpartition(":")[2]
    module = run_file(path)
    if not hasattr(module, name):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f"{path} defines no {name!r}. {suggest(name, known)}")
    return getattr(module, name)


def loaded_files() -> dict[str, Path]:
    """Return the users' files that this process has run, by module name.

    Another process must run such a file before it can unpickle its classes.
    """
    ours = [name for name in sys.modules if name.startswith(_MODULE_PREFIX)]
    return {name: Path(str(sys.modules[name].__file__)) for name in ours}


def run_file(path: Path) -> ModuleType:
    """Run a Python file as a module, once for each version of it and of its local imports."""
    source, *neighbours = (file.read_bytes() for file in with_local_imports(path))
    name = (
        f"{_MODULE_PREFIX}{hashlib.sha256(repr([source, *neighbours]).encode()).hexdigest()[:16]}"
    )
    if name in sys.modules:
        sys.modules[name].__file__ = str(path)  # an earlier copy of the file may be gone
        return sys.modules[name]
    for neighbour, text in zip(with_local_imports(path)[1:], neighbours, strict=True):
        if (
            _local_import_sources.get(neighbour.stem, text) != text
        ):  # another run's file of that name
            sys.modules.pop(neighbour.stem, None)
        _local_import_sources[neighbour.stem] = text
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # The file may import its neighbours. It often lies beside data, so leave no bytecode there.
    writes_no_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(str(path.parent))
        sys.dont_write_bytecode = writes_no_bytecode
    return module


def with_local_imports(path: Path) -> list[Path]:
    """Return the file, followed by the files beside it that it imports, directly or not."""
    found = [path]
    for file in found:
        try:
            source = file.read_bytes()
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from error
        beside = (path.with_name(f"{module}.py") for module in imported_modules(source))
        found += [
            neighbour for neighbour in beside if neighbour not in found and neighbour.is_file()
        ]
    return found


def copy_code(reference: str, root: Path, folder: Path) -> str:
    """Copy a file and its local imports into a new folder, and return its reference there."""
    folder.mkdir()
    for file in with_local_imports(path := reference_path(reference, root)):
        shutil.copyfile(file, folder / file.name)
    return f"{path.name}:{reference.rpartition(':')[2]}"


def imported_modules(source: str | bytes) -> list[str]:
    """Return the top-level names of the modules that some source code imports.

    Text that is not Python imports nothing here, and fails later when it is run.
    """
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return []
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    return sorted({name.partition(".")[0] for name in names})


def describe_callable(function: object) -> str:
    """Return the text by which a saved recipe names a callable that was passed from Python.

    The text holds a digest of the callable's code and settings. A run folder can thus refuse to
    resume with, say, the same optimiser at another learning rate.
    """
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    return f"<{name} {hashlib.sha256(repr(_identity(function)).encode()).hexdigest()[:8]}>"


def _identity(function: object) -> list[object]:
    """Return the names and plain values in a callable, which are the same in every process."""
    match function:
        case partial():
            return [
                _identity(function.func),
                _plain_values(function.args),
                _plain_values(function.keywords),
            ]
        case FunctionType():
            code, outside = function.__code__, inspect.getclosurevars(function)
            values = [code.co_consts, function.__defaults__, outside.nonlocals, outside.globals]
            return [function.__name__, code.co_code, code.co_names, *map(_plain_values, values)]
        case type():
            return [function.__name__]
    modules = function.modules() if hasattr(function, "named_modules") else [function]  # type: ignore[attr-defined]
    return [(type(part).__name__, _plain_values(_public_settings(part))) for part in modules]


def _public_settings(thing: object) -> dict[str, object]:
    """Return an object's public attributes, and the class weights of a PyTorch loss."""
    attributes = getattr(thing, "__dict__", {})
    settings = {k: v for k, v in attributes.items() if not k.startswith("_") and k != "training"}
    if type(thing).__module__ == "torch.nn.modules.loss":  # its buffers weigh the classes
        weights = attributes["_buffers"].items()
        settings |= {name: repr(each.tolist()) for name, each in weights if each is not None}
    return settings


def _plain_values(value: object) -> object:
    """Return the numbers and texts in a value, with None in place of anything else.

    Lists become None too, because they more often hold collected results than settings.
    """
    if isinstance(value, tuple):
        return [_plain_values(item) for item in value]
    if isinstance(value, dict):
        return {
            key: _plain_values(item) for key, item in value.items() if not isinstance(item, dict)
        }
    return value if isinstance(value, int | float | str) else None


def digests_of(reference: str, root: Path) -> dict[str, str]:
    """Return the SHA-256 of a file and of each local import, by path as the recipe writes it."""
    named = PurePath(reference.rpartition(":")[0])
    return {
        named.with_name(file.name).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in with_local_imports(reference_path(reference, root))
    }
