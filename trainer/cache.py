"""The user's cache folder: prepared corpora, and what has been measured on this machine."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..core.files import write_file


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "isoflop")
    return Path(os.environ.get("ISOFLOP_CACHE") or usual).expanduser()


def digest(value: Any) -> str:
    """A short hash of anything that JSON, or failing that `str`, can spell."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def remember(kind: str, key: Any, compute: Callable[[], Any]) -> Any:
    """The JSON value stored under `key`, computed if there is none. A broken cache only costs time."""
    path = cache_folder() / kind / f"{digest(key)}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    value = compute()
    with suppress(OSError):
        write_file(path, json.dumps(value))
    return value
