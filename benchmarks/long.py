"""What judging costs at the sizes of a cluster: a rank's memory, CPU time against length, and a million tokens.

Memory is the rise of the fullest rank's resident memory over a whole point of a sweep: the inputs, the right answers,
the call forward and backward, the judge and the timed laps. Each point has new ranks.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist
from torch import Tensor

import spkit
from spkit import Geometry, studies
from spkit.text.display import bytes_text, text_table

SMALL_HEADS = Geometry(4, 4, 16, 16, name="4/4 heads of 16")
GROUPED_HEADS = Geometry(16, 8, 16, 16, name="16/8 heads of 16")
SHARD, WINDOW, MILLION = 16_384, 128, 2**20
ULYSSES = studies.attention.methods("ulysses")


def new_run(**settings: object) -> spkit.Run:
    return spkit.Run("long", **{"causal": True, "repeats": 1, "out_dir": tempfile.mkdtemp()} | settings)


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def costs(methods: list[spkit.Method], **settings: object) -> tuple[int, float]:
    """The fullest rank's rise in bytes, and all ranks' seconds of CPU."""
    new_run(**settings).ranks.restart()
    new_run(**settings | {"seq_lens": 600}).sweep(methods)  # which loads the libraries' code
    run = new_run(**settings)
    run.ranks.run(Path("/proc/self/clear_refs").write_text, "5")
    before, started = run.ranks.run(resident_bytes, "VmRSS"), run.ranks.run(time.process_time)
    table = run.sweep(methods)
    assert set(table.status) == {"ok"}, table.reason
    rises = [peak - was for peak, was in zip(run.ranks.run(resident_bytes, "VmHWM"), before)]
    return max(rises), sum(run.ranks.run(time.process_time)) - sum(started)


def memory() -> str:
    rows = []
    for model, ranks, shard, window in (
        (SMALL_HEADS, 2, SHARD, WINDOW),
        (SMALL_HEADS, 4, SHARD, WINDOW),
        (SMALL_HEADS, 4, 4 * SHARD, WINDOW),
        (SMALL_HEADS, 2, SHARD, None),
        (Geometry(16, 2, 16, 16, name="16/2 heads of 16"), 2, SHARD, WINDOW),
        (GROUPED_HEADS, 8, SHARD, WINDOW),
    ):
        rise, _ = costs(ULYSSES, model=model, world_size=ranks, seq_lens=ranks * shard, window=window)
        shard_bytes = 4 * shard * sum(heads * dim for heads, dim in model.shapes)
        rows.append(("attention", model.name, ranks, f"{ranks * shard:,}", window or "", rise, shard_bytes))

    model = Geometry(8, 2, 64, 64, name="8/2 heads of 64")
    for ranks in (2, 8):
        rise, _ = costs([studies.decode.SPKIT], model=model, world_size=ranks, seq_lens=ranks * SHARD)
        rows.append(("decode", model.name, ranks, f"{ranks * SHARD:,}", "", rise, 4 * SHARD * 2 * 128))
    lines = ((*row, bytes_text(rise), f"{rise / shard_bytes:.1f}") for *row, rise, shard_bytes in rows)
    return text_table(("study", "heads", "P", "S", "window", "rise", "over a shard"), lines)


def cpu_time() -> str:
    short, long = (
        costs(ULYSSES, model=SMALL_HEADS, world_size=4, seq_lens=length, window=WINDOW)[1]
        for length in (2 * SHARD, 20 * SHARD)
    )
    return f"With a window, {2 * SHARD:,} tokens took {short:.1f} s of CPU. Ten times as many: {long / short:.1f}×."


def one_query_lost_in_backward(q: Tensor, k: Tensor, v: Tensor, *, window: int, **rest: Any) -> Tensor:
    """Forward is right. Backward leaves out one query, which is not in the float64 sample."""
    out = spkit.attention(q, k, v, window=window, **rest)
    is_lost = (torch.arange(out.size(1)) == 1001) & (dist.get_rank() == 2)
    return torch.where(is_lost[:, None, None], out.detach(), out)


def window_one_too_wide(q: Tensor, k: Tensor, v: Tensor, *, window: int, **rest: Any) -> Tensor:
    return spkit.attention(q, k, v, window=window + 1, **rest)


def million() -> str:
    """The controls for padding need a length that P does not divide."""
    run = new_run(model=SMALL_HEADS, world_size=4, seq_lens=MILLION, window=WINDOW, causal=False)
    own = [studies.attention.method(fn, control=True) for fn in (one_query_lost_in_backward, window_one_too_wide)]
    of_padding, others = studies.attention.CONTROLS[:2], studies.attention.CONTROLS[2:]
    start = time.perf_counter()
    table = pd.concat([run.sweep([*ULYSSES, *others, *own]), run.sweep(of_padding, seq_lens=MILLION - 3)])
    assert (table.status == table.control.map({False: "ok", True: "wrong"})).all(), table.reason
    rows = (
        (
            row.method,
            f"{row.seq_len:,}",
            row.status,
            f"{row.row_error / row.row_tolerance:.3g}",
            f"{row.grad_row_error / row.grad_row_tolerance:.3g}",
            row.reason.partition("The first bad row is ")[2],
        )
        for row in table.itertuples()
    )
    header = ("method", "S", "status", "output", "gradients", "first bad row")
    return f"{text_table(header, rows)}\nErrors are over their tolerance. It took {time.perf_counter() - start:.0f} s."


if __name__ == "__main__":
    parts = {"memory": memory, "cpu": cpu_time, "million": million}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().only:
        print(parts[name](), end="\n\n", flush=True)
