"""Decode steps as methods of a sweep. A point's length is its longest request's, and later requests are shorter."""

from collections.abc import Callable
from functools import lru_cache

from torch import Tensor

from spkit.checks.calling import OwnAttention
from spkit.lab.decode_case import DecodeCase
from spkit.lab.harness import LIMITS, Trial
from spkit.lab.parameters import flag, integer
from spkit.lab.study import Method, Point, Row
from spkit.layout.errors import Unsupported
from spkit.layout.problem import require_latent
from spkit.ops.transport import Group

_kept = lru_cache(maxsize=2)(lambda case: case)  # with its right answer, from one method of a sweep to the next


def case_at(point: Point) -> DecodeCase:
    """By the run's own axes `tokens`, `interleave` and `latent`, where it has them."""
    tokens, interleave = (integer(name, point.axes.get(name, 1)) for name in ("tokens", "interleave"))
    geometry, latent = point.model, flag("latent", point.axes.get("latent", False))
    if latent:
        require_latent(geometry.head_dim, geometry.v_dim)
    if geometry.heads % point.world_size:
        raise Unsupported(
            f"Decode gives each rank as many heads, and {point.world_size} does not divide {geometry.heads}."
        )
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
    )
