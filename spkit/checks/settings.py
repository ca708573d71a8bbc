"""Settings in the user's own modules that differ between this process and the ranks, which then run another path.

A test's monkeypatch never reaches the ranks, and what an earlier `parallelize` set there stays.
"""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import Enum
from itertools import chain, islice
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from spkit.oracle.leaves import attributes_of
from spkit.ranks.own_files import is_own, own_file
from spkit.ranks.ranks import Ranks
from spkit.text.display import some_text

Settings = dict[str, str]  # the text of each value, by a path such as model.OPTIONS.fused

_DEEPEST, _MOST_ENTRIES = 3, 200
_as_imported: dict[str, Settings] = {}  # on the first rank, by module: as the first check found them
_at_the_start: list[tuple[dict[str, Settings], Settings]] = []  # of this check: those, and the environment


def unlike_here(ranks: Ranks, code: object) -> Iterator[str]:
    """In words, as a check begins."""
    set_here, set_there = [], []
    for module, (at_first, now) in ranks.run(_on_a_rank, code)[0].items():
        here = _of_module(module) if module in sys.modules else at_first
        for path in _differing(here, now):
            if now.get(path) != at_first.get(path):
                set_there.append(path)
            if path in here and here[path] != at_first.get(path):
                set_here.append(path)
    if set_here:
        yield f"{some_text(set_here)} as set in this process, since the ranks import their own"
    if variables := _variables_set_here(ranks):
        yield f"{some_text(variables)} as set in this process, since the ranks have their own environment"
    if set_there:
        yield f"new ranks, since an earlier call has set {some_text(set_there)} on these"


def _variables_set_here(ranks: Ranks) -> list[str]:
    """An import may have set one on the ranks too."""
    names = _differing_variables(ranks.environment)
    there = ranks.run(_variables, names)[0] if names else {}
    return [f"${name}" for name, value in _variables(names).items() if there[name] != value]


def _variables(names: list[str]) -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in names}


def _differing_variables(before: Settings) -> list[str]:
    """Leaving out those that torch and pytest keep for themselves."""
    names = _differing(before, dict(os.environ))
    return [name for name in names if not name.startswith(("TORCH", "PYTEST"))]


def changed_since(ranks: Ranks) -> list[str]:
    """On any rank, since `unlike_here`. There are none where the ranks have been restarted in between."""
    return list(dict.fromkeys(chain(*ranks.run(_changed))))


def _on_a_rank(code: object) -> dict[str, tuple[Settings, Settings]]:
    """`code` has imported its modules by arriving. The first rank alone answers."""
    now = {name: _of_module(name) for name in list(sys.modules) if own_file(name)}
    _at_the_start[:] = [(now, dict(os.environ))]
    if dist.get_rank():
        return {}
    return {name: (_as_imported.setdefault(name, settings), settings) for name, settings in now.items()}


def _changed() -> list[str]:
    if not _at_the_start:
        return []
    by_module, environment = _at_the_start.pop()
    changed = [path for name, before in by_module.items() for path in _differing(before, _of_module(name))]
    return changed + [f"${name}" for name in _differing_variables(environment)]


def _differing(one: Settings, other: Settings) -> list[str]:
    return [path for path in one | other if one.get(path) != other.get(path)]


def _of_module(name: str) -> Settings:
    return dict(_within(name, getattr(sys.modules.get(name), "__dict__", {}).items(), _DEEPEST))


def _within(path: str, entries: Iterable[tuple[Any, Any]], depth: int) -> Iterator[tuple[str, str]]:
    for key, value in list(entries):
        if isinstance(key, str) and key.isidentifier() and not key.startswith(("__", "_abc")):
            yield from _settings(f"{path}.{key}", value, depth - 1)


def _settings(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    kind = type(value)  # since a proxy or a lazy module would act on isinstance
    if value is None or issubclass(kind, int | float | str | Enum | torch.dtype):
        yield path, repr(value)
    elif kind is FunctionType:
        yield path, value.__code__.co_name
    elif depth < 0 or issubclass(kind, ModuleType):
        return
    elif kind in (list, tuple):
        yield path, repr([dict(_settings("", each, depth - 1)) for each in value[:_MOST_ENTRIES]])
    elif issubclass(kind, dict):
        yield from _within(path, islice(dict.items(value), _MOST_ENTRIES), depth)
    elif issubclass(kind, type):
        yield from _within(path, vars(value).items() if is_own(str(value.__module__)) else (), depth)
    elif issubclass(kind, SimpleNamespace | Namespace) or is_own(str(kind.__module__)):
        with suppress(Exception):  # it guards its attributes
            yield from _within(path, attributes_of(value).items(), depth)
