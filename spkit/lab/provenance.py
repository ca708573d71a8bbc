"""What made a run's results: the code, the packages and the hardware."""

import hashlib
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import spkit

_PACKAGE = Path(spkit.__file__).parent


def installed_versions() -> dict[str, str]:
    versions = {"spkit": spkit.__version__, "python": platform.python_version()}
    for package in ("torch", "torch-npu", "transformers", "papermill"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def code() -> dict[str, str | None]:
    """A fingerprint of spkit's source, which any edit changes, and the commit where it runs from a clone."""
    digest = hashlib.sha256()
    for file in sorted(_PACKAGE.rglob("*.py")):
        if not any(part.startswith(".") for part in file.relative_to(_PACKAGE).parts):  # editors' copies
            digest.update(file.relative_to(_PACKAGE).as_posix().encode() + b"\0" + file.read_bytes())
    commit = None
    if (_PACKAGE.parent / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "-C", str(_PACKAGE.parent), "rev-parse", "HEAD"]
            commit = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    return {"fingerprint": digest.hexdigest()[:16], "commit": commit}


def kinds_of_rank(hardware: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each with how many there are of it. Host names stay out of files that get shared."""
    kinds = [{name: value for name, value in rank.items() if name != "host"} for rank in hardware]
    return [{**kind, "ranks": kinds.count(kind)} for i, kind in enumerate(kinds) if kind not in kinds[:i]]
