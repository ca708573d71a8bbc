"""A trace in words, and as a CSV."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from textwrap import fill

from spkit.lab.results import csv_line
from spkit.meter.meter import ByLine, Site, ranks_text
from spkit.ranks.hosts import describe_exit
from spkit.text.display import bytes_text, count_text, text_table
from spkit.trace.record import Record
from spkit.trace.summary import Meeting, Summary

_MOST_ROWS = 40
_OF_A_CALL = ("collective", "op", "dtype", "shape", "group", "phase")
_COLUMNS = ("rank", "file", "line", *_OF_A_CALL, "calls", "bytes_sent", "refusal", "way_out", "shims")


def paragraphs(summary: Summary, folder: Path) -> list[str]:
    parts = [_table(summary), _agreement(summary), _refusals(summary), _gaps(summary, folder)]
    return [part for part in parts if part]


def write_csv(summary: Summary, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        file.write(",".join(_COLUMNS) + "\n")
        for rank, table in summary.by_rank.items():
            for site, total in table.items():
                call = site.kind, site.op, site.dtype, list(site.shape), list(site.group), site.phase
                refusal = summary.refusals.get(site, ("", "", ""))
                row = rank, site.file, site.line, *call, total.calls, total.bytes_sent, *refusal
                file.write(csv_line(dict(zip(_COLUMNS, row, strict=True)), _COLUMNS))


def _table(summary: Summary) -> str:
    start, table = summary.start, summary.by_line
    ranks = count_text(start.world_size, "rank")
    if not table:
        return f"{start.script} made no collective on {ranks}. Processes that it starts itself are not traced."
    calls, sent = sum(total.calls for total in table.values()), sum(total.bytes_sent for total in table.values())
    heaviest = set(sorted(table, key=lambda site: -table[site].bytes_sent)[:_MOST_ROWS])
    shown = ByLine({site: total for site, total in table.items() if site in heaviest})
    lines = [
        f"{start.script} sent {bytes_text(sent)} in {count_text(calls, 'call')}, metered and summed over {ranks}.",
        text_table(ByLine.HEADER, shown.rows()),
    ]
    if len(table) > len(shown):
        lines.append(f"and {count_text(len(table) - len(shown), 'lighter row')}, in calls.csv")
    return "\n".join(lines)


def _agreement(summary: Summary) -> str:
    if not summary.disagreement:
        can_tell = len(summary.last) > 1 and not summary.cut
        return "In each group, the ranks' calls agree in kind, size and order." if can_tell else ""
    found, what = summary.disagreement
    ranks = found.channel.ranks
    where = f"the group of {_ranks(ranks)}"
    if found.channel.tag is not None:
        where = f"the sends from rank {ranks[0]} to rank {ranks[1]}"
    how = f"it differs in {what}" if what else "not every rank made it"
    alike = defaultdict(list)
    for rank in found.calls:
        alike[_what_rank_did(rank, found, summary)].append(rank)
    lines = [f"- {_ranks(same)}: {text}" for text, same in alike.items()]
    return "\n".join([f"The ranks first disagree at call {found.number} of {where}: {how}.", *lines])


def _what_rank_did(rank: int, found: Meeting, summary: Summary) -> str:
    if record := found.calls[rank]:
        return _call_text(record)
    if last := summary.last.get(rank):
        group = "this group" if last.group_name == found.channel.group_name else "another group"
        return f"never made it. Its last call, in {group}, was {_call_text(last)}"
    return "made no call at all"


def _call_text(record: Record) -> str:
    call = record.call
    text = f"{call.site.where}, {_site_text(call.site)}"
    if record.bytes_from:
        room = {rank: count for rank, count in record.bytes_from.items() if count}
        return f"{text}, with bytes for {call.bytes_to} and room for {room}"
    if record.peer is not None and call.kind not in ("send", "recv"):
        return f"{text}, with root {record.peer}"
    return text


def _site_text(site: Site) -> str:
    return f"{site.collective} of {site.dtype} {list(site.shape)}" if site.dtype else site.collective


def _refusals(summary: Summary) -> str:
    if not (chip := summary.start.chip):
        return ""
    if not summary.refusals:
        calls = "the calls" if summary.ok else "those calls that were recorded"
        return f"By its table, the {chip} would refuse none of {calls}."
    by_way_out: dict[str, dict[str, None]] = defaultdict(dict)  # each line once, however many shapes it had
    for site, refusal in summary.refusals.items():
        by_way_out[refusal.way_out][f"- {site.where}: {refusal.reason}"] = None
    lines = [f"By its table, the {chip} would refuse these calls."]
    lines += ["\n".join([*same, fill(f"Way out: {way_out}", 110)]) for way_out, same in by_way_out.items()]
    return "\n\n".join(lines)


def _gaps(summary: Summary, folder: Path) -> str:
    cut_short = defaultdict(list)
    for rank, end in summary.ends.items():
        if not end:
            cut_short["has no recorded end"].append(rank)
        elif end.status:
            cut_short["was told to stop" if end.was_told_to_stop else describe_exit(end.status)].append(rank)
    lines = [f"On {_ranks(ranks)} the script {how}, so the trace stops short." for how, ranks in cut_short.items()]
    lines += [f"The count of {_ranks(sorted(ranks))} is too low. {why}" for why, ranks in summary.unseen.items()]
    for rank, line in summary.cut.items():
        lines.append(
            f"rank{rank}.jsonl is cut short or damaged at line {line}. Only the calls before that are counted."
        )
    for name in sorted(summary.unmatched):
        lines.append(
            f"--through {name} matched nothing. Name the file, the folder or the function of a line in the table."
        )
    if summary.unnamed and len(summary.by_rank) > 1:
        lines.append(
            f"The records of {_ranks(summary.unnamed)} name no run. Whether they are of this one is unchecked."
        )
    if summary.foreign:
        lines.append(f"The records of {_ranks(summary.foreign)} are not of the same run as rank 0's, and are refused.")
    if summary.missing:
        lines.append(
            f"This run has no records of {_ranks(summary.missing)} here. Copy the other nodes' rank*.jsonl into this "
            f"folder, and run `spkit trace {folder}`."
        )
    return "\n".join(lines)


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {ranks_text(ranks)}"
