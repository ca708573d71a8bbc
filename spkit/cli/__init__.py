"""The command line. Each command imports what it needs as it runs, which keeps `spkit plan` clear of torch."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import spkit
from spkit.errors import explaining_missing_cann


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("spkit", description="A workbench for sequence parallelism.")
    parser.add_argument("--version", action="version", version=f"spkit {spkit.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, target: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.set_defaults(target=target)
        return sub

    report = command("report", "cli.report:report", "run notebooks, and write their results and one report.html")
    report.add_argument(
        "notebooks",
        nargs="*",
        metavar="NOTEBOOK",
        help="02, attention, or a path; by default all that need no download",
    )
    report.add_argument("--out", type=Path, metavar="DIR", help="by default a new folder under runs/")
    report.add_argument(
        "-p", nargs=2, action="append", default=[], dest="pairs", metavar=("NAME", "VALUE"), help="a parameter"
    )
    report.add_argument(
        "-f", type=Path, action="append", default=[], dest="files", metavar="FILE", help="parameters, as YAML or JSON"
    )

    compare = command("compare", "cli.compare:compare", "list what changed between two runs; exit 1 on a regression")
    compare.add_argument("old", type=Path, metavar="OLD", help="a run's folder, or one of its CSV files")
    compare.add_argument("new", type=Path, metavar="NEW")
    compare.add_argument(
        "--error-ratio", metavar="FACTOR", help="an error that grows by more than this is a regression"
    )
    compare.add_argument(
        "--time-ratio", metavar="FACTOR", help="the same for time, such as 1.2; by default it is ignored"
    )

    init = command("init", "cli.notebooks:init", "copy the notebooks out for editing")
    init.add_argument("folder", type=Path, metavar="DIR")

    plan = command(
        "plan", "cli.plan:plan", "predict what a model costs on a cluster, or one attention layer on P ranks"
    )
    plan.add_argument("--model", required=True, help="a preset, a config.json or its folder, or a Hugging Face id")
    plan.add_argument("--seq-len", required=True, metavar="S", help="such as 4096, or 32k,256k")
    plan.add_argument("--dtype", default="float16", help="by default float16")
    plan.add_argument("--batch", default="1", metavar="B")
    plan.add_argument(
        "--causal", nargs="?", const="true", metavar="BOOL", help="by default false for a layer, and a model's own"
    )
    plan.add_argument(
        "--order", help="contiguous, zigzag, per_document, balanced or thd; by default contiguous, and a model's best"
    )
    plan.add_argument("--documents", metavar="FILE", help="lengths to draw a pack of documents from")
    plan.add_argument("--seed", help="of that pack")
    plan.add_argument("--chip", help="310p, 910a, a2, a3, or a file from `spkit doctor --save`")
    plan.add_argument("--latency-us", "--latency", metavar="US", help="of one collective, in microseconds")
    plan.add_argument("--json", action="store_true", dest="as_json", help="print the rows as JSON")
    whole = plan.add_argument_group("a whole model")
    whole.add_argument("--nodes", metavar="SERVERSxCARDS", help="such as 2x8")
    whole.add_argument("--tp", help="tensor-parallel sizes, such as 4,8; by default auto, for all")
    whole.add_argument("--phase", help="prefill, the default, or decode: one token for each of B requests of length S")
    whole.add_argument("--memory", metavar="SIZE", help="of one card, such as 64G")
    whole.add_argument("--reserve", metavar="SIZE", help="of that, for the runtime, such as 4G; by default 10%%")
    whole.add_argument("--weight-bits", metavar="BITS", help="for quantized weights; by default the dtype's")
    whole.add_argument(
        "--link-gb-s", metavar="WITHIN,BETWEEN", help="GB/s that a card sends within and between servers"
    )
    whole.add_argument(
        "--mesh", nargs="?", const="true", metavar="BOOL", help="a link for each pair of cards; by default on the A2"
    )
    whole.add_argument("--tflops", help="that one card achieves")
    whole.add_argument("--memory-gb-s", metavar="GB/S", help="at which a card reads its memory, which bounds decode")
    whole.add_argument(
        "--timings", metavar="FILE", help="from `spkit doctor --save`, for the speeds that are not given"
    )
    layer = plan.add_argument_group("one attention layer")
    layer.add_argument("--world-size", metavar="P")
    layer.add_argument("--window", metavar="TOKENS", help="in place of the model's own")
    layer.add_argument(
        "--bandwidth-gb-s", "--bandwidth", metavar="GB/S", help="of one rank's link; adds an estimated time"
    )
    layer.add_argument(
        "--dry-run", action="store_true", default=None, help="also meter the pick's real code on meta tensors"
    )

    doctor = command("doctor", "cli.doctor:doctor", "try the collectives against the chip's table, and time them")
    doctor.add_argument(
        "--world-size", default="2", metavar="P", help="by default 2; probe with as many as you will use"
    )
    doctor.add_argument("--device", default="auto", help="auto, cpu, npu or cuda")
    doctor.add_argument("--chip", help="the table to compare with; emulated where the ranks are not that chip")
    doctor.add_argument("--timeout", default="30", metavar="SECONDS", help="for each probe")
    doctor.add_argument("--save", type=Path, metavar="FILE.json", help="save what was found, as a chip and as timings")
    doctor.add_argument("--only", choices=("probes", "timings"), help="leave the other out")

    trace = command("trace", "cli.trace:trace", "run a script unchanged under the meter; for torchrun to start")
    trace.add_argument("--chip", help="list the calls that it would refuse: 310p, 910a, a2, a3, or a doctor's file")
    trace.add_argument("--out", type=Path, metavar="DIR", help="by default runs/trace")
    trace.add_argument(
        "--through",
        action="append",
        default=[],
        metavar="NAME",
        help="a file, folder or function whose calls are charged to its caller; may be repeated",
    )
    trace.add_argument("script", type=Path, metavar="SCRIPT", help="or an earlier trace's DIR, to report on it again")
    trace.add_argument("arguments", nargs=argparse.REMAINDER, metavar="ARG", help="the script's own")

    command("worker", "ranks.worker:serve_cluster", "be a rank for a notebook; for torchrun to start")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """0 where all is well, 1 where something was found wrong, and 2 where the command could not run."""
    arguments = vars(_parser().parse_args(argv))
    command, (module, function) = arguments.pop("command"), arguments.pop("target").split(":")
    try:
        with explaining_missing_cann():
            return getattr(import_module(f"spkit.{module}"), function)(**arguments)
    except (ValueError, OSError, ImportError) as error:
        print(f"spkit {command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"spkit {command}: interrupted.", file=sys.stderr)
        return 130
