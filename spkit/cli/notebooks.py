"""The notebooks that ship with spkit, and `spkit init`."""

import shutil
from pathlib import Path

import spkit
from spkit.errors import suggestion


def shipped() -> list[Path]:
    """Inside the package where it was installed from a wheel, and beside it in a clone."""
    package = Path(spkit.__file__).parent
    return sorted((package / "notebooks").glob("*.ipynb")) or sorted((package.parent / "notebooks").glob("*.ipynb"))


def find(name: str) -> Path:
    """A notebook by its path, or a shipped one by its name, its number or the rest of its name."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    for path in shipped():
        number, _, title = path.stem.partition("_")
        if name.lower() in (path.name, path.stem, number, number.lstrip("0"), title):
            return path
    known = [path.stem for path in shipped()]
    raise ValueError(f"There is no notebook {name!r}.{suggestion(name, known)} spkit has {', '.join(known)}.")


def init(folder: Path) -> int:
    folder = folder.expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for path in shipped():
        if (folder / path.name).exists():
            print(f"kept    {folder / path.name}, which was there already")
        else:
            print(f"copied  {shutil.copyfile(path, folder / path.name)}")
    return 0
