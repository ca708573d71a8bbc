"""`spkit plan`: a whole model where any of its options is given, and otherwise one attention layer."""

import json
from typing import Any

import spkit
from spkit.errors import MAX_TRACED_RANKS, Unsupported
from spkit.layout.cost import Cost
from spkit.planner.answer import Answer, answer_table
from spkit.planner.layer import layer_heading, layer_lines, layer_questions, layer_rows, pick_for
from spkit.planner.question import answers
from spkit.text.display import text_table
from spkit.text.values import integer, positive, positive_or_zero, several

_OF_A_WHOLE_MODEL = (
    "nodes", "tp", "memory", "reserve", "link_gb_s", "mesh", "tflops", "memory_gb_s", "timings", "phase", "weight_bits",
)  # fmt: skip


def plan(as_json: bool, **options: Any) -> int:
    given = {name: value for name, value in options.items() if value is not None}
    if not given.keys() & {"nodes", "world_size"}:
        raise ValueError("Give --nodes for a whole model, such as 2x8, or --world-size for one attention layer.")
    if not given.keys() & set(_OF_A_WHOLE_MODEL):
        return _plan_layers(as_json, **given)

    if given.keys() & {"window", "dry_run"}:
        raise ValueError("--window and --dry-run are for one layer, with --world-size and no option of a whole model.")
    for flat, name in (("world_size", "nodes"), ("bandwidth_gb_s", "link_gb_s")):
        if flat in given and name in given:
            raise ValueError(f"Give --{flat} or --{name}, not both.".replace("_", "-"))
    if "world_size" in given:
        given["nodes"] = 1, integer("--world-size", given.pop("world_size"))
    if "bandwidth_gb_s" in given:
        given["link_gb_s"] = [given.pop("bandwidth_gb_s")] * 2
    found = answers(**given)
    if as_json:
        print(json.dumps([row | {"notes": answer.notes} for answer in found for row in answer.rows()], indent=1))
    else:
        _show(found)
    return int(not all(answer.pick for answer in found))


def _show(found: list[Answer]) -> None:
    for model in dict.fromkeys(answer.work.model for answer in found):
        kinds = "".join(f"\n  {count} × {kind}" for count, kind in model.kinds)
        print(f"{model.name} has {model.parameters / 1e9:.4g} billion parameters, and these layers:{kinds}")
    print("Bytes and memory are predicted for the busiest card, over one forward step. Times are estimates.\n")
    shared = [note for note in found[0].notes if all(note in answer.notes for answer in found)]
    for answer in found:
        print(f"{answer.heading}\n{text_table(*answer_table(answer))}")
        print(answer.conclusion, *(note for note in answer.notes if note not in shared), "", sep="\n")
    print(*shared, sep="\n")


def _plan_layers(
    as_json: bool,
    bandwidth_gb_s: str | None = None,
    latency_us: str | None = None,
    dry_run: bool = False,
    **options: Any,
) -> int:
    if latency_us and not bandwidth_gb_s:
        raise ValueError("--latency-us needs --bandwidth-gb-s too, to estimate a time.")
    link = None
    if bandwidth_gb_s:
        latency = positive_or_zero("--latency-us", latency_us or 0)
        link = positive("--bandwidth-gb-s", bandwidth_gb_s), latency
    if dry_run and (ranks := max(several(integer)("--world-size", options["world_size"]))) > MAX_TRACED_RANKS:
        raise ValueError(f"--dry-run takes at most {MAX_TRACED_RANKS:,} ranks, not {ranks:,}. Leave it out to predict.")
    questions = list(layer_questions(**options))
    rows: list[dict[str, Any]] = []
    status = 0
    for question in questions:
        pick, traced = pick_for(question.problem), None
        if isinstance(pick, Cost) and dry_run:
            traced = spkit.dry_run(question.problem, **pick.options)
        if isinstance(pick, Unsupported) or traced not in (None, pick.bytes_by_rank):
            status = 1
        if as_json:
            rows += layer_rows(question, pick, link, traced)
        else:
            print(layer_heading(question), *layer_lines(question, pick, link, traced), "", sep="\n")
    if as_json:
        print(json.dumps(rows, indent=1))
    else:
        for model in dict.fromkeys(question.model for question in questions if question.model.notes):
            print(f"Of {model.name}:", *model.notes, "", sep="\n")
    return status
