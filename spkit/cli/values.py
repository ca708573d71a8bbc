"""The parameters of `spkit report`, typed as papermill would type them, and checked as they were written."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from papermill.iorw import NoDatesSafeLoader

from spkit.lab import parameters
from spkit.text.tables import read_text


class Given(NamedTuple):
    written: Any  # with every scalar still text, since YAML alone would make [1,024] 1 and 20
    typed: Any


def read_pairs(pairs: list[tuple[str, str]]) -> dict[str, Given]:
    return {name: Given(text, _typed(text)) for name, text in pairs}


def _typed(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"True": True, "False": False, "None": None}.get(text, text)


def read_file(file: Path) -> dict[str, Given]:
    try:
        text = read_text(file).replace("\t", "  ").replace("\N{NO-BREAK SPACE}", " ")
        written, typed = (yaml.load(text, loader) or {} for loader in (yaml.BaseLoader, NoDatesSafeLoader))
    except OSError as error:
        raise ValueError(f"-f: {file} cannot be read ({error.strerror}).") from None
    except yaml.YAMLError as error:
        raise ValueError(f"-f: {file} is neither YAML nor JSON: {error}") from None
    if not (text.strip() and isinstance(written, dict)):
        raise ValueError(f"-f: {file} must hold lines such as `seq_lens: [128, 257]`.")
    return _by_name(written, typed)


def take_parts(given: dict[str, Given], notebooks: Collection[str]) -> dict[str, dict[str, Given]]:
    """Takes out what stands under a notebook's name, and so is for that notebook alone."""
    parts = {}
    for notebook in notebooks:
        if notebook in given and isinstance(given[notebook].written, dict):
            parts[notebook] = _by_name(*given.pop(notebook))
    return parts


def _by_name(written: dict[str, Any], typed: dict[str, Any]) -> dict[str, Given]:
    return {name: Given(value, typed.get(name, value)) for name, value in written.items()}


def checked(given: dict[str, Given]) -> dict[str, Any]:
    """The typed values. One of spkit's own parameters stays as it was written wherever typing would change it."""
    values = {}
    for name, (written, typed) in given.items():
        meant = parameters.parse({name: written})
        values[name] = written if name in parameters.PARSERS else typed
        with suppress(ValueError):
            if parameters.parse({name: typed}) == meant:
                values[name] = typed
    return values
