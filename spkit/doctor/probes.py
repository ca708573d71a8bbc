"""Try every collective and dtype on real ranks, check the values, and compare with the chip's table."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from spkit.ascend.shims_310p import LOCAL_REDUCTIONS, shims
from spkit.layout.chips import DTYPE_BYTES, MOVES, REDUCE_OPS, REDUCTIONS, Chip, Entry, can
from spkit.meter.emulation import on_chip
from spkit.ops.groups import all_to_all_rows, current_device
from spkit.oracle.harness import is_emulated
from spkit.ranks.blame import RankError
from spkit.ranks.ranks import Ranks

_DTYPES = sorted(DTYPE_BYTES, key=lambda dtype: dtype != "float32")
ENTRIES: list[Entry] = [  # each after the simpler ones that it builds on
    *((collective, dtype, "") for collective in MOVES for dtype in _DTYPES),
    *((collective, dtype, op) for collective in REDUCTIONS for dtype in _DTYPES for op in REDUCE_OPS),
]
ESSENTIAL = {("all_gather", "float32", ""), ("all_reduce", "float32", "sum"), ("all_reduce", "float32", "max")}


class Probe(NamedTuple):
    entry: Entry
    expected: bool  # by the table
    fault: str  # empty where it worked
    tried: bool = True  # False where a simpler call had failed, whose fault this has

    @property
    def differs(self) -> bool:
        return self.expected == bool(self.fault)


def survey(
    ranks: Ranks, chip: Chip | None, entries: list[Entry] = ENTRIES, attempt: Callable[..., bool] | None = None
) -> Iterator[Probe]:
    """A probe that raises, hangs or kills a rank is a finding, and the next one gets new ranks.

    That is dear. So a collective that fails in float32 is not tried again, nor is a dtype whose sum fails.
    """
    faults: dict[Entry, str] = {}
    for entry in entries:
        collective, dtype, op = entry
        if (ranks.device, dtype) == ("npu", "float64"):  # there is no such tensor: it would be float32
            continue
        if (collective, ranks.world_size) == ("send", 1):  # there is nobody to send to
            continue
        expected, plain_op = can(chip, collective, dtype, ranks.world_size, op), "sum" if op else ""
        if fault := faults.get((collective, "float32", plain_op)) or faults.get((collective, dtype, plain_op)):
            yield Probe(entry, expected, fault, tried=False)
            continue
        try:
            right = ranks.run(_on_rank, attempt or try_collective, chip, is_emulated(chip, ranks), *entry)
            faults[entry] = "" if all(right) else "gave wrong values"
        except RankError as error:
            faults[entry] = error.summary.splitlines()[0][:160]
        yield Probe(entry, expected, faults[entry])


def as_found(chip: Chip, probes: list[Probe], world_size: int) -> Chip:
    worked = frozenset(probe.entry for probe in probes if not probe.fault)
    return replace(chip, probed_ranks=world_size, worked=worked, failed=frozenset(p.entry for p in probes) - worked)


def _on_rank(attempt: Callable[..., bool], chip: Chip | None, emulated: bool, *entry: str) -> bool:
    with on_chip(chip, emulated), shims(None):
        return attempt(*entry)


def try_collective(collective: str, dtype_name: str, op: str) -> bool:
    """Whether this rank got the right values."""
    rank, size, dtype = dist.get_rank(), dist.get_world_size(), getattr(torch, dtype_name)
    root = size - 1

    def row(sender: int, piece: int = 0) -> Tensor:
        """Small enough for an int8 sum or product, and for int64 too large to survive a trip through a float."""
        large = 2**53 + 1 if dtype == torch.int64 else 3
        values = [(sender + piece) % 2, 1 + (sender == root), large * (sender == piece)]
        return torch.tensor(values if op else [*values, (sender * size + piece) % 127]).to(dtype)

    def reduced(piece: int) -> Tensor:
        rows = torch.stack([row(sender, piece) for sender in range(size)]).long()
        return LOCAL_REDUCTIONS[op](rows, 0).to(dtype)

    def here(*rows: Tensor) -> Tensor:
        return torch.cat(rows).to(current_device())

    everyone, mine = range(size), here(row(rank))
    pieces, reduce_op = here(*(row(rank, piece) for piece in everyone)), getattr(dist.ReduceOp, op.upper() or "SUM")
    got, expected = [torch.zeros_like(mine) for _ in everyone], [row(sender) for sender in everyone]
    match collective:
        case "all_gather":
            dist.all_gather(got, mine)
        case "all_gather_uneven":
            expected = [row(sender).repeat(sender + 1) for sender in everyone]
            got = [torch.zeros_like(here(x)) for x in expected]
            dist.all_gather(got, here(expected[rank]))
        case "gather":
            dist.gather(mine, got if rank == root else None, root)
            expected = expected if rank == root else got
        case "all_to_all":
            got, expected = [torch.zeros_like(pieces)], [row(sender, rank) for sender in everyone]
            dist.all_to_all_single(got[0], pieces)
            # Attention also needs uneven splits. Here rank 0 has nothing to send, and the root gets nothing.
            uneven = [row(sender, rank).repeat(sender * (root - rank)) for sender in everyone]
            outbox = [row(rank, piece).repeat(rank * (root - piece)) for piece in everyone]
            got.append(all_to_all_rows(here(*outbox), None, list(map(len, outbox)), list(map(len, uneven))))
            expected += uneven
        case "scatter":
            got, expected = got[:1], [row(root, rank)]
            dist.scatter(got[0], list(pieces.chunk(size)) if rank == root else None, root)
        case "broadcast":
            got, expected = [mine], [row(root)]
            dist.broadcast(mine, root)
        case "send":
            got, expected = [mine], [row(root if rank == 0 else rank)]
            if rank in (0, root):
                dist.recv(mine, root) if rank == 0 else dist.send(mine, 0)
        case "all_reduce":
            got, expected = [mine], [reduced(0)]
            dist.all_reduce(mine, reduce_op)
        case "reduce":
            got, expected = [mine], [reduced(0) if rank == root else mine]
            dist.reduce(mine, root, reduce_op)
        case "reduce_scatter":
            got, expected = got[:1], [reduced(rank)]
            dist.reduce_scatter(got[0], list(pieces.chunk(size)), reduce_op)
    return mine.dtype == dtype and torch.equal(*(torch.cat([x.cpu() for x in side]) for side in (got, expected)))
