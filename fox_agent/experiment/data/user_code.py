"""Import a user's functions by name, and pickle them by value so later edits change nothing."""

from __future__ import annotations

import importlib
import io
import json
import pickle
import runpy
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from fox_agent.errors import DamagedFileError, InvalidInputError, MissingFileError, Refusal
from fox_agent.experiment.data.sources import RunSource
from fox_agent.experiment.messages import Message, describe, option
from fox_agent.experiment.store import trust
from fox_agent.experiment.store.layout import FUNCTIONS
from fox_agent.io import checksums

Function: TypeAlias = Callable[..., Any]

_VERSION, _PYTHON = 1, f"{sys.version_info.major}.{sys.version_info.minor}"
_OWN_PACKAGES = ("fox_agent", "fox_envs", "fox_callbacks", "fox_kernels")
# Modules that stored files name, and where their contents are now.
_MOVED = {"fox_agent.experiment.withheld": "fox_agent.experiment.data.pruning"}
_BY_VALUE = threading.Lock()  # Guards cloudpickle's process-wide by-value registry.


def find(spec: str, trusted: bool) -> Function:
    """The function that ``module:function`` or ``file.py:function`` names."""
    home, _, name = spec.rpartition(":")
    if not home or not name:
        raise InvalidInputError(f"{spec!r} must be module:function or file.py:function")
    path = Path(home)
    if path.suffix in (".py", ".pkl") and not path.is_file():
        raise MissingFileError(f"there is no file {home}, which {spec} names")
    if path.name == FUNCTIONS:
        names = unpack(checksums.verified(path).read_bytes(), path, trusted)
    else:
        try:
            with _importing_from(path.parent if path.suffix == ".py" else Path()):
                is_file = path.suffix == ".py"
                names = runpy.run_path(home) if is_file else vars(importlib.import_module(home))
        except Exception as error:
            raise InvalidInputError(Message(f"{home} cannot be run: ", describe(error))) from error
    if not callable(names.get(name)):
        raise InvalidInputError(f"{home} has no function {name}")
    return names[name]


def gather(specs: Mapping[str, str], source: RunSource) -> dict[str, Function]:
    """The function for each name in ``specs``: the source's callable, or else `find`'s."""
    given = source.functions
    return {n: given[n] if n in given else find(spec, source.trust) for n, spec in specs.items()}


def pack(functions: Mapping[str, Function], prune: Callable[[str, Function], Function]) -> bytes:
    """The content of functions.pkl: a line of JSON with the signature, and then the pickle.

    The code of every module that is not installed is pickled by value.

    Args:
        prune: Maps a function's name and the function to the copy that is stored.
    """
    import cloudpickle

    from fox_agent.experiment.data.pruning import dumps

    with _BY_VALUE, ExitStack() as stack:
        for module in _users_modules():
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        copies = {}
        for name, function in functions.items():
            try:
                copies[name] = prune(name, function)
            except Refusal:
                raise
            except Exception as error:  # Pickling and loading run the objects' own code.
                raise InvalidInputError(
                    f"the feature {name!r} cannot be stored with the run ({error}): let it use "
                    "no open file, connection, lock or random draw"
                ) from error
        code = dumps(copies)
    header = {
        "format": _VERSION,
        "python": _PYTHON,
        "signature": trust.sign(_PYTHON.encode() + code),
    }
    return json.dumps(header).encode() + b"\n" + code


def unpack(packed: bytes, path: Path, trusted: bool) -> dict[str, Function]:
    """Unpickle what `pack` wrote to ``path``. This runs its code.

    Unless it is ``trusted``, it must have this user's signature.
    """
    line, _, code = packed.partition(b"\n")
    try:
        header = json.loads(line)
        version, python = int(header["format"]), header["python"]
    except (ValueError, KeyError, TypeError):
        raise DamagedFileError(path) from None
    if version > _VERSION:
        raise InvalidInputError(f"{path} has format {version}: upgrade fox-agent")
    again = Message("give the same functions again as ", option("features"))
    if python != _PYTHON:  # Another version's bytecode can crash the interpreter.
        raise InvalidInputError(
            Message(f"{path} holds code for Python {python}: use that version, or ", again)
        )
    if not trusted:
        signature = str(header.get("signature"))
        trust.check(_PYTHON.encode() + code, [signature], path, "holds the code of features")
    try:
        return _MigratingUnpickler(io.BytesIO(code)).load()
    except Exception as error:
        raise InvalidInputError(
            Message(f"{path} cannot be loaded ({error}): install what it needs, or ", again)
        ) from error


class _MigratingUnpickler(pickle.Unpickler):
    """Finds our own classes and functions that have moved since a file was stored."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(_MOVED.get(module, module), name)
        except (ImportError, AttributeError):
            if module.partition(".")[0] not in _OWN_PACKAGES or "." not in module:
                raise
            # Pickle names a public object by its private module. A parent package exports it.
            return self.find_class(module.rpartition(".")[0], name)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put ``folder`` on `sys.path`, as ``python file.py`` does and a console script does not."""
    sys.path.insert(0, entry := str(folder.absolute()))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(entry)


def _users_modules() -> Iterator[Any]:
    """The imported modules that are not installed, standard or ours."""
    standard = sysconfig.get_path("stdlib")
    for name, module in list(sys.modules.items()):
        # Not getattr, which makes a lazy module import something.
        attributes = getattr(module, "__dict__", {})
        file = attributes.get("__file__")
        if (
            isinstance(file, str)
            and file.endswith(".py")
            and Path(file).is_absolute()
            and attributes.get("__name__") == name
            and name.partition(".")[0] not in _OWN_PACKAGES
            and not file.startswith(standard)
            and not {"site-packages", "dist-packages"} & set(Path(file).parts)
        ):
            yield module


@contextmanager
def missing_column_errors(function: str, columns: Collection[str]) -> Iterator[None]:
    """Explain a column that a user's function cannot find: the loader renames and drops some."""
    try:
        yield
    except (KeyError, AttributeError) as error:
        if isinstance(error, KeyError):
            wanted = error.args[0] if error.args else None
        else:
            wanted = error.name if type(error.obj).__name__ == "DataFrame" else None
        if not isinstance(wanted, str) or wanted in columns:
            raise
        raise InvalidInputError(
            Message(
                f"{function} finds no {wanted!r}: the bars that it is given have the columns "
                f"{', '.join(columns)}. Name any other in ",
                option("extra"),
            )
        ) from error
