"""What torch_npu's profiler saw of the collectives: on an NPU, the count that stands in the place of the sockets'."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

_FILE = "communication.json"
_BANDWIDTH, _TIME = "Communication Bandwidth Info", "Communication Time Info"
_LINKS = ("HCCS", "PCIE", "SIO", "RDMA")  # SDMA, the fifth, is the sum of those within a server
_COLLECTIVES = {  # as the meter names them
    "allgather": "all_gather",
    "allgatherv": "all_gather",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    "alltoallv": "all_to_all",
    "alltoallvc": "all_to_all",
    "batchsendrecv": "batch_send_recv",
    "receive": "recv",
    "reducescatter": "reduce_scatter",
    "reducescatterv": "reduce_scatter",
}
_HOW = (
    "Profile again with experimental_config=torch_npu.profiler._ExperimentalConfig(profiler_level="
    "torch_npu.profiler.ProfilerLevel.Level1), exported as text, with collectives inside the profiled steps."
)


def load_profile(path: str | Path) -> pd.DataFrame:
    """A row for each collective of each rank, in the order of their starts.

    `path` is a rank's `communication.json`, or any folder above one or more of them. `time_ms` includes the wait for
    other ranks. `rank` is empty where neither a `profiler_info_<rank>.json` nor a folder `rank<rank>` tells it.
    """
    table = pd.DataFrame([row for file in _find_files(Path(path).expanduser()) for row in _read(file)])
    if table.empty or not table.bytes_sent.any():
        raise ValueError(f"{path} records no bytes, as at the profiler's default level 0. {_HOW}")
    table = table.astype({"rank": "Int64", "step": "Int64"})
    return table.sort_values(["rank", "file", "start_us"], ignore_index=True)


def _find_files(path: Path) -> list[Path]:
    if not path.exists():
        raise ValueError(f"There is no {path}. Pass the folder that the profiler wrote, or a {_FILE} in it.")
    if path.is_file():
        return [path]
    found = list(_walk(path))
    files = [file for file in found if file.name == _FILE]
    for folder in (path, *(info.parent for info in found if info.match("profiler_info*.json"))):  # each rank has one
        if not any(folder in file.parents for file in files):
            raise ValueError(
                f"{folder} has no {_FILE}. torch_npu's profiler writes none at its default level 0, or where it "
                f"exports only a database. {_HOW}"
            )
    return files


def _walk(path: Path) -> Iterator[Path]:
    """Through links, but into each folder once, and not into hidden ones, where Jupyter keeps copies."""
    seen = set()
    for folder, inner, names in os.walk(path, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            inner.clear()
            continue
        seen.add(real)
        # A folder's own name comes before a link's, since it may tell the rank.
        inner[:] = sorted((name for name in inner if name[0] != "."), key=lambda name: Path(folder, name).is_symlink())
        for file in (Path(folder, name) for name in names):
            if not file.exists():
                raise ValueError(f"{file} is a broken link, which may have been a rank's. Mend it or delete it.")
            yield file


def _read(file: Path) -> list[dict[str, Any]]:
    try:
        return list(_rows(json.loads(file.read_bytes()), file))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(
            f"{file} is not the {_FILE} of torch_npu's profiler ({error!r}). Pass that file, which is in "
            "ASCEND_PROFILER_OUTPUT at level 1 or 2, or a folder above it."
        ) from None


def _rows(steps: dict[str, Any], file: Path) -> Iterator[dict[str, Any]]:
    rank = _rank(file.absolute())
    for step, kinds in steps.items():
        for key, operation in (kinds["collective"] | kinds["p2p"]).items():
            name, _, group = key.partition("@")  # hcom_allReduce__586_0_1@1752268860
            if name.lower().startswith("total"):
                continue
            times, links = operation[_TIME], operation[_BANDWIDTH]
            sent = {link: round(float(links[link]["Transit Size(MB)"]) * 1e6) for link in links if link != "SDMA"}
            kind = name.removeprefix("hcom_").partition("_")[0].lower()
            yield {
                "rank": rank,
                "step": int(step.removeprefix("step")) if step != "step" else None,
                "collective": _COLLECTIVES.get(kind, kind),
                "bytes_sent": sum(sent.values()),
                "link": "+".join(link for link, count in sent.items() if count),
                "time_ms": float(times["Elapse Time(ms)"]),
                "wait_ms": float(times["Wait Time(ms)"]),
                **{f"bytes_{link.lower()}": sent.get(link, 0) for link in _LINKS},
                "start_us": float(times["Start Timestamp(us)"]),
                "name": name,
                "group": group,
                "file": str(file),
            }


def _rank(file: Path) -> int | None:
    folders = file.parents[:2]  # ASCEND_PROFILER_OUTPUT, and the rank's own
    names = [info.stem for folder in folders for info in folder.glob("profiler_info_*.json")]
    for name in (*names, *(folder.name for folder in folders)):
        if found := re.match(r"(?:profiler_info|rank)[_-]?(\d+)", name):
            return int(found[1])
    return None
