"""Sign the code that this user's folders name, so that it can be told from anyone else's.

A signature is an HMAC under a key in the user's home. It is stored in the folder and says nothing
of where that lies, so it holds after a move or a copy.
"""

from __future__ import annotations

import hmac
import os
import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from harness.store.named_code import Code, code_in_config, code_in_overrides, places_of
from harness.store.schema import Config, Launch

_KEY_BYTES = 32
_SIGNATURE_DIGITS = 32

_trusted_here: set[tuple[Path, str]] = set()
"""Each folder and code that the user has trusted in this process. The folder may be read-only."""


def key_file() -> Path:
    """Return the file of the user's signing key, which need not exist."""
    import platformdirs

    chosen = os.environ.get("HARNESS_KEY_FILE")
    return Path(chosen) if chosen else platformdirs.user_data_path("lr-harness") / "signing.key"


def sign(code: Collection[Code]) -> list[str]:
    """Return a signature for each piece of code, or none if the key can't be read or made."""
    key = (_read_key() or _make_key()) if code else None
    return sorted({_signature(key, piece) for piece in code}) if key else []


def sign_launch(launch: Launch, config: Config | None = None) -> Launch:
    """Return the record of this user's own start, signed for itself and for the run's config."""
    code = [*places_of(launch), *code_in_overrides(launch), *code_in_config(config or {})]
    return replace(launch, signatures=sign(code))


def unsigned(code: Iterable[Code], signatures: Collection[str], folder: Path) -> list[Code]:
    """Return the pieces of a folder's code that this user has neither signed nor trusted."""
    pending = [piece for piece in code if (folder.absolute(), piece.content) not in _trusted_here]
    key = _read_key() if pending else None
    if not key:
        return pending
    return [piece for piece in pending if _signature(key, piece) not in signatures]


def trust_in_this_process(code: Iterable[Code], folder: Path) -> None:
    """Have `unsigned` pass over these pieces of a folder's code."""
    _trusted_here.update((folder.absolute(), piece.content) for piece in code)


def without_foreign_places(launch: Launch, folder: Path) -> Launch:
    """Return a folder's launch, with no working directory or config flags unless they are signed.

    Python and its libraries import from the working directory, and Hydra obeys a config folder.
    """
    if not unsigned(places_of(launch), launch.signatures, folder):
        return launch
    command = [argument for argument in launch.command if not str(argument).startswith("--config")]
    return replace(launch, cwd="", flags={}, command=command)


def _signature(key: bytes, code: Code) -> str:
    message = code.content.encode(errors="backslashreplace")
    return hmac.new(key, message, "sha256").hexdigest()[:_SIGNATURE_DIGITS]


def _read_key() -> bytes | None:
    try:
        return key_file().read_bytes()
    except OSError:
        return None


def _make_key() -> bytes | None:
    """Of several processes that make a key at once, the first to link its file wins."""
    path = key_file()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with NamedTemporaryFile(dir=path.parent) as draft:  # only its owner can read it
            draft.write(secrets.token_hex(_KEY_BYTES).encode())
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, path)
    return _read_key()
