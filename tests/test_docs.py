"""The manual's Python runs as it stands."""

import re
import shutil
from pathlib import Path

import pytest

import spkit

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.M | re.S)  # with what it prints
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_snippets_run(page, gloo, few_cases, request, tmp_path, monkeypatch, capsys):
    for run in ("laptop", "cluster"):
        shutil.copytree(ROOT / "tests/data/format_1", tmp_path / "runs" / run)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("spkit.lab.run.warm_ranks", lambda world_size, device: gloo)

    def shared_ranks(world_size, *args, **kwargs):
        ranks = request.getfixturevalue({2: "gloo2", 3: "gloo3", 4: "gloo"}[world_size])
        monkeypatch.setattr(ranks, "close", lambda: None)
        return ranks

    monkeypatch.setattr(spkit, "Ranks", shared_ranks)
    namespace = {"__name__": "__main__", "spkit": spkit}
    for block, printed in BLOCK.findall(page.read_text()):
        if block.startswith("# On each rank"):
            gloo.run(exec, f"import spkit, torch, torch.distributed as dist\n{block}", {})
        elif printed:  # a whole script
            capsys.readouterr()
            exec(block, {"__name__": "__main__"})
            assert capsys.readouterr().out == printed
        else:
            exec(block, namespace)
            assert namespace.get("verdict", True)


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert not anchor or anchor in anchors, (page.name, target, anchor)


def test_every_field_of_the_metadata_is_listed():
    fields = [name for name in vars(spkit.compat.MetadataForPadding()) if not name.startswith("_")]
    assert set(re.findall(r"^\| `([a-z]\w+)` \|", (ROOT / "docs/core.md").read_text(), re.M)) == set(fields)
