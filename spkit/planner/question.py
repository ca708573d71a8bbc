"""The planner's question as people type it, in Python or on the command line."""

import re
from collections.abc import Callable
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spkit.doctor.findings import LINKS, Timings, load_timings
from spkit.errors import MAX_PLANNED_CARDS
from spkit.lab import parameters
from spkit.lab.documents import Documents, parse_documents
from spkit.layout.chips import find_chip
from spkit.layout.cost import divisors
from spkit.layout.padding import ALL_ORDERS
from spkit.models import Model, load_model
from spkit.planner.answer import Answer
from spkit.planner.cluster import Cluster
from spkit.planner.work import PHASES, Workload
from spkit.text.values import (
    choice,
    flag,
    integer,
    is_none,
    number,
    optional,
    path,
    positive,
    positive_or_zero,
    several,
    word,
)

if TYPE_CHECKING:
    from pandas import DataFrame


# Cards are sold by powers of two, so G, GB and GiB are all 2^30.
_POWERS = {"": 1, "m": 2**20, "g": 2**30, "t": 2**40}
_MEMORY_UNITS = {prefix + ending: size for prefix, size in _POWERS.items() for ending in ("", "i", "b", "ib")}
RESERVE = "10%"  # as vLLM's gpu_memory_utilization of 0.9 leaves


def plan(model: Any, seq_len: Any, **options: Any) -> "DataFrame":
    """What `spkit plan` prints for a whole model, with a row for each length and layout. `answers` has the options.

    Bytes and memory are predicted for the busiest card, and times are estimates. `notes` says what they leave out.
    Where `fits` or `pick` is withheld it is missing, and `reason` says what would settle it.
    """
    import pandas as pd

    found = answers(model, seq_len, **options)
    table = pd.DataFrame(row | {"notes": " ".join(answer.notes)} for answer in found for row in answer.rows())
    kinds = {name: "Int64" for name in table if "bytes" in name} | {
        name: float for name in table if "estimated" in name
    }
    return table.astype(kinds | dict.fromkeys(("fits", "pick", "tie"), "boolean"))


def answers(
    model: Any,
    seq_len: Any,
    *,
    nodes: Any,
    tp: Any = "auto",
    memory: Any = None,
    link_gb_s: Any = None,
    latency_us: Any = None,
    tflops: Any = None,
    memory_gb_s: Any = None,
    timings: str | Path | None = None,
    chip: Any = None,
    phase: str = "prefill",
    batch: Any = 1,
    dtype: Any = "float16",
    weight_bits: Any = None,
    causal: Any = None,
    order: Any = None,
    documents: Any = None,
    seed: Any = 0,
    reserve: Any = None,
    mesh: Any = None,
) -> list[Answer]:
    """One for each model, dtype, batch and length, any of which may be several.

    Args:
        nodes: Servers and the cards of each, as "2x8" or (2, 8).
        tp: One or several, or "auto" for all that divide the cards.
        memory: Of one card, as "64G", which is 64 GiB, or in bytes.
        reserve: The part of that which the model cannot use, as "4G" or "5%". By default 10%.
        link_gb_s, latency_us: Of one card to all the others of its server, and then to other servers.
        mesh: Whether a card has a separate link to each other card of its server. By default, true for the A2.
        tflops, memory_gb_s: What one card achieves.
        timings: A file from `spkit doctor --save`, for the speeds that are not given. By default, the chip's.
        causal: By default, as the model is.
        order: One or several. By default, each layout takes its best.
        documents: Lengths, or a file of them. Unless they add up to the length, a pack is drawn from them.
    """
    servers, cards_per_server = _nodes(nodes)
    chip_found = optional(lambda _, value: find_chip(value))("chip", chip)
    if chip_found:
        chip_found.require_servers(servers)
    measured = _timings(timings, chip)
    links = _by_link("link_gb_s", link_gb_s, servers, positive)
    latencies = _by_link("latency_us", latency_us, 1, positive_or_zero)
    if latencies:
        latencies.setdefault("between", latencies["within"])
    if latencies and not links:
        raise ValueError("latency_us needs link_gb_s too, to estimate a time.")
    tflops, memory_gb_s = optional(positive)("tflops", tflops), optional(positive)("memory_gb_s", memory_gb_s)
    if memory_gb_s and not (tflops or measured):
        raise ValueError("memory_gb_s needs tflops too, to estimate a time.")
    memory_bytes = optional(_memory)("memory", memory)
    is_mesh = bool(chip_found and chip_found.mesh) if is_none(mesh) else flag("mesh", mesh)
    cluster = Cluster(
        servers, cards_per_server, memory_bytes, links, latencies, tflops, memory_gb_s, measured, chip_found,
        mesh=is_mesh, reserve_bytes=_reserve(reserve, memory_bytes),
    )  # fmt: skip

    phase, tps = choice(PHASES)("phase", phase), _tps(tp, servers * cards_per_server)
    orders = [] if _is_auto(order) else several(choice(ALL_ORDERS))("order", order)
    packs, seed = parse_documents("documents", documents), parameters.parse({"seed": seed})["seed"]
    if phase == "decode" and (orders or any(packs)):
        raise ValueError("order and documents are for prefill. In decode, a batch is requests of seq_len tokens each.")
    bits, found = optional(partial(integer, most=64))("weight_bits", weight_bits), []
    for each, kind, is_causal, rows, lengths, length in product(
        several(_model)("model", model),
        parameters.parse({"dtype": dtype})["dtype"],
        several(optional(flag))("causal", causal),
        several(integer)("batch", batch),
        packs,
        several(integer)("seq_len", seq_len),
    ):
        is_causal = each.causal if is_causal is None else is_causal
        if phase == "decode" and not (is_causal and each.vocab_size):
            raise ValueError(f"Decode needs a causal model with a vocabulary, and {each.name} is not planned as one.")
        work = Workload(each, length, rows, phase, kind, is_causal, pack(lengths, length, seed), bits)
        found.append(Answer(work, cluster.in_dtype(kind), tps, orders, read=(lengths.summary,) if lengths else ()))
    return found


def pack(documents: Documents | None, seq_len: int, seed: int) -> tuple[int, ...] | None:
    if not documents:
        return None
    if sum(documents.lengths) == seq_len:
        return (0, *accumulate(documents.lengths))
    return tuple(documents.pack(seq_len, seed))


def _is_auto(value: Any) -> bool:
    return value is None or word(value) == "auto"


def _model(name: str, value: Any) -> Model:
    model = load_model(value)
    if model.lacking:
        raise ValueError(f"{model.lacking} Without that, only one attention layer can be planned.")
    return model


def _nodes(value: Any) -> tuple[int, int]:
    text = "x".join(map(str, value)) if isinstance(value, tuple | list) else word(value)
    if not (parts := re.fullmatch(r"([1-9]\d{0,8})\s*[x×*]\s*([1-9]\d{0,8})", text)):
        raise ValueError(f"nodes: {value!r} is not servers and the cards of each, such as 2x8 or 1x4.")
    servers, cards_per_server = int(parts[1]), int(parts[2])
    if servers * cards_per_server > MAX_PLANNED_CARDS:
        raise ValueError(f"nodes: {value!r} is past the limit of {MAX_PLANNED_CARDS:,} cards.")
    return servers, cards_per_server


def _tps(value: Any, cards: int) -> list[int]:
    tps = [] if _is_auto(value) else several(integer)("tp", value)
    if strays := [tp for tp in tps if cards % tp]:
        raise ValueError(f"tp: {strays[0]} does not divide the {cards} cards. Pass auto, or some of {divisors(cards)}.")
    return tps


def _memory(name: str, value: Any) -> int:
    size = number(value, _MEMORY_UNITS)
    if size is None or not 2**20 <= size < 2**63:
        raise ValueError(f"{name}: {value!r} is not one card's memory with its unit, such as 64G.")
    return int(size)


def _reserve(value: Any, memory_bytes: int | None) -> int:
    if not memory_bytes:
        if not is_none(value):
            raise ValueError("reserve is a part of a card's memory, so it needs memory too.")
        return 0
    text = RESERVE if is_none(value) else word(value)
    if text.endswith("%"):
        percent = number(text.removesuffix("%"))
        size = percent and percent * memory_bytes / 100
    else:
        size = number(text, _MEMORY_UNITS)
    if size is None or not (size == 0 or 2**10 <= size < memory_bytes):
        raise ValueError(f"reserve: {value!r} is not a part of a card's memory with its unit, such as 4G, 5% or 0.")
    return int(size)


def _by_link(name: str, value: Any, servers: int, parse: Callable[[str, Any], float]) -> dict[str, float]:
    if is_none(value):
        return {}
    items = value if isinstance(value, tuple | list) else re.findall(r"[^\s,;()\[\]]+", word(value))
    if len(items) != 2 and not (len(items) == 1 and servers == 1):
        raise ValueError(f"{name}: {value!r} is not two figures, within a server and between servers, such as 200,20.")
    return {link: parse(name, item) for link, item in zip(LINKS, items)}


def _timings(file: Any, chip: Any) -> Timings | None:
    if given := optional(path)("timings", file):
        if not (timings := load_timings(given)):
            raise ValueError(f"timings: {given} holds no times. Make a new file with `spkit doctor --save`.")
        return timings
    is_file = isinstance(chip, str | Path) and path("chip", chip).is_file()
    return load_timings(path("chip", chip)) if is_file else None
