"""Which modules are the user's own.

Local ranks import each of them from the driver's file, since a project may have several conftest.py.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import spec_from_file_location

from spkit.meter.collective import is_installed


def is_own(module_name: str) -> bool:
    """As opposed to installed. A script and a notebook are."""
    if module_name.partition(".")[0] in sys.stdlib_module_names or module_name.startswith("torch."):
        return False  # some of these have no file
    return module_name == "__main__" or not is_installed(_file_of(module_name))


def own_file(module_name: str) -> str:
    """From which one of the user's modules was imported. It is empty for any other."""
    return _file_of(module_name) if is_own(module_name) and module_name not in ("__main__", "__mp_main__") else ""


def _file_of(module_name: str) -> str:
    file = getattr(sys.modules.get(module_name), "__dict__", {}).get("__file__")  # getattr would load a lazy module
    return file if isinstance(file, str) else ""


def own_files() -> dict[str, str]:
    """In the driver, those of its top-level modules and packages, by name. An alias is left out."""
    files = {name: own_file(name) or _own_folder(name) for name in list(sys.modules) if "." not in name}
    return {name: file for name, file in files.items() if file and vars(sys.modules[name]).get("__name__") == name}


def _own_folder(name: str) -> str:
    """Of a package without __init__.py, such as `tests` where pytest imports by file and leaves the path alone."""
    folders = set(getattr(sys.modules.get(name), "__dict__", {}).get("__path__") or ())
    is_own_folder = len(folders) == 1 and not _file_of(name) and not is_installed(*folders)
    return folders.pop() if is_own_folder else ""


class _Finder:
    def __init__(self) -> None:
        self.files: dict[str, str] = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file = self.files.get(name, "")
        if os.path.isdir(file):
            if file in (getattr(PathFinder.find_spec(name), "submodule_search_locations", None) or ()):
                return None  # so that it may gain other folders from the path
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = [file]
            return spec
        return spec_from_file_location(name, file) if os.path.isfile(file) else None


_finder = _Finder()


def import_from(files: dict[str, str]) -> None:
    """On a rank."""
    _finder.files = files
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
