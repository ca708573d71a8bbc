"""The core stands alone, and imports point down the table of docs/development.md."""

import ast
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import PATIENCE_S

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
WORKBENCH = ["cli", "plots", "studies", "planner", "trace", "doctor", "checks", "lab", "oracle", "ranks"]
WORKBENCH += ["cpu_kernels", "meter", "hf"]
LAYERS = [*WORKBENCH, "compat", "ascend", "ops", "layout", "models", "text", "errors"]
# Released names that live above their package, and load on first use.
LAZY = {("hf/__init__.py", "spkit.checks.hf_model"), ("ascend/__init__.py", "spkit.meter.emulation")}


def imported_by(path):
    """Within functions too, through spkit's own lazy names, and by a string."""
    import spkit

    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module != "spkit":
            assert not node.level, f"{path} has a relative import"
            yield node.module
        elif isinstance(node, ast.ImportFrom):
            yield from (f"spkit.{spkit._HOMES.get(alias.name, alias.name)}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "spkit":
            yield f"spkit.{spkit._HOMES.get(node.attr, node.attr)}"
        elif isinstance(node, ast.Constant) and re.fullmatch(r"spkit\.[\w.]+", str(node.value)):
            yield node.value


def test_imports_point_down():
    upward = set()
    for path in (ROOT / "spkit").rglob("*.py"):
        name = path.relative_to(ROOT / "spkit").as_posix()
        if not name.startswith("__") and ".ipynb_checkpoints" not in name:
            above = LAYERS[: LAYERS.index(re.split("[/.]", name)[0])]
            upward |= {
                (name, found) for found in imported_by(path) if any(re.match(rf"spkit\.{x}\b", found) for x in above)
            }
    assert upward == LAZY


def test_the_manual_has_the_same_table():
    layers = (ROOT / "docs/development.md").read_text().partition("## Commands")[0]
    assert re.findall(r"^\| `(\w+)(?:\.py)?` \|", layers, re.M) == LAYERS


def with_requirements(*names):
    needed = [Requirement(line) for name in names for line in metadata.requires(name) or ()]
    further = {
        canonicalize_name(each.name) for each in needed if not each.marker or each.marker.evaluate({"extra": ""})
    }
    return {*names, *(with_requirements(*further) if further else ())}


USES_THE_CORE = """
import os, sys
store, workbench, *absent = sys.argv[1:]
sys.modules.update(dict.fromkeys(absent))  # so that importing one fails

import torch, torch.distributed as dist
import spkit
from spkit.compat import MetadataForPadding
from spkit.ops.ulysses import ulysses_attention

child = os.fork()
rank = int(child == 0)
dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)

metadata, tokens = MetadataForPadding.for_tokens(5), torch.arange(5)
assert metadata.allgather_unpadding_aligned(metadata.padding_slice(tokens)).equal(tokens)

x = spkit.Padding(5, 2).shard(torch.arange(1.0, 6).view(1, 5, 1, 1).expand(1, 5, 2, 8), rank, dim=1).requires_grad_()
assert spkit.all_to_all(x, 2, 1).shape == (1, 6, 1, 8)
for attend in (ulysses_attention, spkit.attention):
    out = attend(0 * x, 0 * x, x, seq_len=5, causal=True)
    out.sum().backward()
    assert out[0, :, 0, 0].allclose(torch.tensor([[1, 1.5, 2], [2.5, 3, 0]][rank]))

count = torch.tensor([2**60 + rank])
with spkit.ascend.assume("310p", on_cpu=True), spkit.ascend.shims():
    dist.all_reduce(count)
assert count.item() == 2**61 + 1

assert not [name for name in workbench.split() if f"spkit.{name}" in sys.modules]
dist.destroy_process_group()
os._exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_the_core_works_with_only_torch_and_numpy(tmp_path):
    present = with_requirements("torch", "numpy") | {"spkit", "optree"}  # torch 2.7 imports that, if it is listed
    absent = [
        module
        for module, packages in metadata.packages_distributions().items()
        if not present & set(map(canonicalize_name, packages)) and module not in sys.stdlib_module_names
    ]
    assert {"pandas", "matplotlib", "psutil", "cloudpickle"} <= set(absent)
    command = [sys.executable, "-c", USES_THE_CORE, tmp_path / "store", " ".join(WORKBENCH), *absent]
    subprocess.run(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=PATIENCE_S)
