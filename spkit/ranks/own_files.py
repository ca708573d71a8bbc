"""Local ranks import each of the user's modules from the driver's file. A project may have several conftest.py."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

from spkit.meter.collective import is_installed


def own_files() -> dict[str, str]:
    """In the driver, those of its top-level modules and packages, by name."""
    files = {}
    for name in [name for name in list(sys.modules) if "." not in name and not name.startswith("__")]:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        file = namespace.get("__file__")
        if isinstance(file, str) and not is_installed(file) and namespace.get("__name__") == name:
            files[name] = file
    return files


class _Finder:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self.files.get(name, "")
        return spec_from_file_location(name, file) if os.path.isfile(file) else None


_finder = _Finder()


def import_from(files: dict[str, str]) -> None:
    """On a rank."""
    _finder.files = files
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
