"""What has been released keeps working: every name with its parameters, every flag, and every stored result.

data/released_interface.json is `interface()` as commit 4272921 gave it. It holds each name in an `__all__`, in the
manual or in a shipped notebook, and the public members of the classes and studies among them.
"""

import csv
import inspect
import json
import pkgutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import papermill
import pytest

import spkit
from spkit.cli import _parser
from spkit.cli.notebooks import find
from spkit.lab.columns import cell_text

pytestmark = pytest.mark.quick
DATA = Path(__file__).parent / "data"
RELEASED = json.loads((DATA / "released_interface.json").read_text())
NOTEBOOKS = sorted(DATA.glob("released_notebooks*/*.ipynb"))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def parameters_of(value):
    """Each as "name kind default". None for what is not called."""
    if not (inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, BaseException))):
        return parameters_of(value.__func__) if inspect.ismethod(value) else None

    def default(parameter):
        if parameter.default is parameter.empty:
            return "required"
        return repr(parameter.default) if isinstance(parameter.default, str | int | float | None) else "optional"

    return [f"{each.name} {each.kind.name} {default(each)}" for each in inspect.signature(value).parameters.values()]


def resolve(name):
    """ "module:attribute.attribute". A dataclass's field may exist on its instances alone."""
    owner, _, attribute = name.rpartition(".")
    if ":" in owner and is_dataclass(kind := pkgutil.resolve_name(owner)):
        for field in fields(kind):
            if field.name == attribute:
                return field
    return pkgutil.resolve_name(name)


def flags():
    (commands,) = (action.choices for action in _parser()._actions if action.dest == "command")
    return {
        f"{command} {flag}": f"{action.nargs} {action.default}"
        for command, parser in commands.items()
        for action in parser._actions
        for flag in action.option_strings or [action.metavar]
    }


def interface(names):
    return {"names": {name: parameters_of(resolve(name)) for name in names}, "flags": flags()}


def positional(parameters):
    return [parameter for parameter in parameters if parameter.split()[1] in BY_POSITION]


@pytest.mark.parametrize("module", sorted({name.partition(":")[0] for name in RELEASED["names"]}))
def test_every_released_name_takes_its_released_parameters(module):
    for name, released in RELEASED["names"].items():
        if name.startswith(f"{module}:"):
            now = parameters_of(resolve(name))
            if released is not None:
                assert set(released) <= set(now), name
                assert positional(now)[: len(positional(released))] == positional(released), name
                assert not any(added.endswith(" required") for added in set(now) - set(released)), name


def test_every_released_flag_takes_what_it_took():
    assert RELEASED["flags"].items() <= flags().items()


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_no_notebook_loses_a_parameter(path):
    assert papermill.inspect_notebook(str(path)).keys() <= papermill.inspect_notebook(str(find(path.stem))).keys()


def test_format_2_opens_whole():
    table = spkit.load_results(DATA / "format_2")
    with open(DATA / "format_2" / "07_your_own_study.csv") as file:
        records = list(csv.DictReader(file))
    assert len(records) == 24 and table.chunks.dtype == "Int64" and table.largest_mean.dtype == float
    for loaded, record in zip(table.to_dict("records"), records, strict=True):
        assert {name: cell_text(loaded[name]) for name in record} == record
