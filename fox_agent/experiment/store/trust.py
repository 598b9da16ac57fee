"""Sign the code that a run stores or names, so that only its creator runs it unasked.

The signature is an HMAC under a key in the user's home folder. It does not cover the run's path, so
a run can be moved or copied, and it cannot be forged from the folder's contents.
"""

from __future__ import annotations

import hmac
import json
import os
import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from fox_agent.errors import UntrustedCodeError
from fox_agent.experiment.config.resolution import names_function
from fox_agent.experiment.messages import Message, option, warn
from fox_agent.experiment.store.layout import FUNCTIONS
from fox_agent.io.atomic import replacing

# Not under an XDG variable, which a cron job would lack.
_KEY_FILE, _KEY_BYTES = "~/.fox-agent/signing.key", 32
# A fallback for this process, used when the key file cannot be written.
_UNSAVED = secrets.token_bytes(_KEY_BYTES)


def sign(code: bytes) -> str:
    return _signature(_saved_key() or _new_key(), code)


def check(code: bytes, signatures: Collection[str], path: Path, what: str) -> None:
    """Refuse ``code`` unless this user signed it. The message begins with ``path`` and ``what``."""
    keys = filter(None, [_saved_key(), _unsaved_key()])
    if {_signature(key, code) for key in keys}.isdisjoint(signatures):
        raise UntrustedCodeError(
            Message(
                f"{path} {what}, and has no signature of yours: it came from another user or "
                "machine, or from an earlier version. That code could do anything that you can. "
                "If you trust it, add ",
                option("trust", True),
            )
        )


def sign_settings(values: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(sign(code) for _, code in _code_in(values))


def check_settings(values: Mapping[str, Any], signatures: Collection[str], path: Path) -> None:
    for what, code in _code_in(values):
        check(code, signatures, path, what)


def _code_in(values: Mapping[str, Any]) -> Iterator[tuple[str, bytes]]:
    """For each setting that can run code: a description of it, and the bytes to sign."""

    def entry(what: str, *signed: Any) -> tuple[str, bytes]:
        return what, json.dumps(signed, sort_keys=True).encode()

    if (env := values.get("env") or "").rpartition(":")[0] not in ("", "fox_envs"):
        yield entry(f"imports the env {env}", "env", env)
    if _holds_text(kwargs := values.get("env_kwargs")):  # An env may import what it is given.
        yield entry("has text in env_kwargs, which can name code", "env_kwargs", kwargs)
    if cluster := values.get("cluster"):  # What a cluster sends back is unpickled.
        yield entry(f"takes results from the cluster {cluster}", "cluster", cluster)
    strategy = [spec for spec in [values.get("strategy") or ""] if names_function(spec)]
    for spec in [*values.get("features", {}).values(), *strategy]:
        source, _, name = str(spec).rpartition(":")
        if Path(source).name != FUNCTIONS:  # That file has a signature of its own.
            source = str(Path(source).resolve()) if source.endswith(".py") else source
            yield entry(f"runs the function {spec}", "function", source, name)


def _holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str)


def _signature(key: bytes, code: bytes) -> str:
    return hmac.new(key, code, "sha256").hexdigest()


def _saved_key() -> bytes | None:
    with suppress(OSError, RuntimeError):  # A process need not have a home.
        if len(key := Path(_KEY_FILE).expanduser().read_bytes()) == _KEY_BYTES:
            return key
    return None


def _unsaved_key() -> bytes:
    return _UNSAVED + os.fsencode(os.path.expanduser(_KEY_FILE))


def _new_key() -> bytes:
    try:
        path = Path(_KEY_FILE).expanduser()
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (key := _saved_key()) is None:
                with replacing(path) as file:
                    os.chmod(file.name, 0o600)
                    file.write(key := secrets.token_bytes(_KEY_BYTES))
        return key
    except (OSError, RuntimeError) as error:
        text = f"{_KEY_FILE} cannot be written ({error}), so to run this run's code later, add "
        warn(UserWarning(Message(text, option("trust", True))))
        return _unsaved_key()
