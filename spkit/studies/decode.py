"""Decode steps as methods of a sweep. A point's length is its longest request's, and later requests are shorter."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import pandas as pd
from torch import Tensor

from spkit.checks.calling import OwnAttention
from spkit.errors import Unsupported
from spkit.lab.study import Memory, Method, Point, Row
from spkit.layout.cost import predict_decode, require_decode_heads
from spkit.ops.decode import decode_attention
from spkit.ops.groups import Group
from spkit.oracle.crash import LIMITS
from spkit.oracle.decode_case import DecodeCase
from spkit.oracle.harness import Trial
from spkit.studies.attention import points_shared
from spkit.text.values import integer


@lru_cache(maxsize=2)
def _kept(case: DecodeCase) -> DecodeCase:
    """An equal case that has its right answer already, from the sweep's last method."""
    return case


def case_at(point: Point) -> DecodeCase:
    """By the run's own axes `tokens` and `interleave`, where it has them. A latent is taken in the absorbed form."""
    tokens, interleave = (integer(name, point.axes.get(name, 1)) for name in ("tokens", "interleave"))
    geometry, latent = point.model.latent or point.model, point.model.latent is not None
    require_decode_heads(geometry.heads, point.world_size)
    if tokens > point.seq_len:
        raise Unsupported(f"A context of {point.seq_len} tokens has no {tokens} new ones.")
    lengths = tuple(max(point.seq_len * (point.batch - n) // point.batch, tokens) for n in range(point.batch))
    return DecodeCase(
        geometry, point.world_size, lengths, tokens, interleave, point.window,
        latent=latent, dtype=point.dtype, seed=point.seed,
    )  # fmt: skip


def method(
    fn: Callable[..., Tensor],
    name: str | None = None,
    *,
    control: bool = False,
    bytes_by_rank: Callable[[Point], int] | None = None,
) -> Method:
    """`fn(q, k_cache, v_cache, *, cache_lens, group, interleave)`, as `spkit.check` takes it in decode.

    Args:
        bytes_by_rank: Your prediction of what each rank sends. A row is wrong where the meter differs.
    """
    own = OwnAttention(fn, "decode")

    def prepare(point: Point, group: Group) -> Trial:
        case = _kept(case_at(point))
        return case.trial(own.bound_to(case, group), group)

    def predict(point: Point) -> Row:
        if case_at(point).latent and not own.names("v_dim"):
            raise Unsupported("It does not name v_dim, so it cannot be given a latent.")
        return {"bytes_predicted": point.world_size * bytes_by_rank(point)} if bytes_by_rank else {}

    return Method(
        name or str(getattr(fn, "__name__", "yours")),
        prepare,
        predict,
        control=control,
        fixed={"causal": True},
        refusals=LIMITS,
        editable=True,
        applies=["batch", "window"] if own.names("window") else ["batch"],
        memory=_cache_memory,
    )


def _cache_memory(point: Point) -> Memory:
    case = case_at(point)
    channels = case.geometry.head_dim + (0 if case.latent else case.geometry.v_dim)
    rows = point.batch * point.seq_len // point.world_size
    return Memory(device_bytes=rows * case.geometry.kv_heads * channels * point.element_bytes)


def _our_bytes(point: Point) -> int:
    case = case_at(point)
    return predict_decode(
        case.geometry, point.world_size, batch=point.batch, tokens=case.tokens, dtype=point.dtype, chip=point.chip
    )


SPKIT = replace(method(decode_attention, "spkit", bytes_by_rank=_our_bytes), editable=False)


def break_even(table: pd.DataFrame, exchange: str, gathering: str) -> Iterator[str]:
    """From the metered bytes, of which an exchange's are in proportion to the new tokens."""
    keys, right = points_shared(table), table[table.status == "ok"]
    both = right[right.method == exchange].merge(right[right.method == gathering], on=keys)
    for row in both[both.bytes_metered_x > 0].drop_duplicates([key for key in keys if key != "tokens"]).itertuples():
        tokens = row.bytes_metered_y * row.tokens // row.bytes_metered_x + 1
        yield (
            f"For {row.model} at S = {row.seq_len} on {row.world_size} ranks, gathering the cache sends less than "
            f"{exchange} from {tokens} new tokens on."
        )
