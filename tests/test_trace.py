"""`spkit trace`: whole runs of a script, and the reading of records that warm ranks have made."""

import csv
import gc
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
import torch.distributed as dist
from support import PATIENCE_S, eventually, free_port, has_ended
from torch.distributed import all_reduce as imported_earlier

from spkit.ascend import CHIPS, assume, shims
from spkit.cli import main
from spkit.meter.dry_run import fake_rank
from spkit.trace import files
from spkit.trace.record import Recorder
from spkit.trace.report import paragraphs, write_csv
from spkit.trace.summary import Summary

TRAIN = """\
import sys, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, init_device_mesh, parallel
from spkit.meter.wire import bytes_written

assert sys.argv[1:] == ["--out", "mine"] and __name__ == "__main__"
dist.init_process_group("gloo")
mesh, x = init_device_mesh("cpu", (2,)), torch.ones(512, 512, requires_grad=True)
layer, before = lambda: torch.nn.Linear(512, 512, bias=False), bytes_written()
ddp = DDP(layer())  # ddp start
quiet = DDP(layer(), init_sync=False, broadcast_buffers=False, find_unused_parameters=True)
fsdp = fully_shard(layer(), mesh=mesh)
rows = parallel.parallelize_module(layer(), mesh, parallel.RowwiseParallel(input_layouts=Replicate()))  # cut
for step in range(2):
    ddp(x).sum().backward()  # ddp
    quiet(x).sum().backward()  # quiet
    fsdp(x).sum().backward()  # fsdp
    rows(x).sum().backward()  # dtensor
    dist.all_reduce(torch.tensor([step]))  # count
dist.barrier()
open(f"wire{dist.get_rank()}", "w").write(str(bytes_written() - before))
dist.destroy_process_group()
"""
HANGS = """\
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
time.sleep(9999) if dist.get_rank() else dist.broadcast(torch.ones(3), 1)
"""
MIB = 2**20


def test_ddp_fsdp_and_dtensor_under_torchrun(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    command = [sys.executable, *f"{torchrun} -m spkit trace --chip 310p --out out train.py --out mine".split()]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 1 and "calls agree" in done.stdout and "stops short" not in done.stdout, done

    table = pd.read_csv(tmp_path / "out" / "calls.csv", keep_default_na=False)
    table["where"] = [TRAIN.splitlines()[line - 1].partition("# ")[2] for line in table.line]
    large = table[table.bytes_sent > 1000].groupby(["where", "collective", "phase"]).bytes_sent.sum()
    assert large.to_dict() == {
        ("ddp start", "broadcast", "forward"): MIB,
        ("cut", "scatter", "forward"): MIB // 2,
        ("ddp", "all_reduce", "backward"): 4 * MIB,
        ("quiet", "all_reduce", "backward"): 4 * MIB,
        ("fsdp", "all_gather", "forward"): 2 * MIB,
        ("fsdp", "reduce_scatter", "backward"): 2 * MIB,
        ("dtensor", "all_reduce", "forward"): 4 * MIB,
        ("dtensor", "all_gather", "backward"): 2 * MIB,
    }
    wire = sum(int((tmp_path / f"wire{rank}").read_text()) for rank in range(2))
    twice_by_gloo = table.bytes_sent[table.collective == "reduce_scatter"].sum()
    assert wire == pytest.approx(table.bytes_sent.sum() + twice_by_gloo, rel=0.002)

    refused = table[table.refusal != ""]
    expected = {("ddp start", "bypassed"), ("ddp", "bypassed"), ("cut", ""), ("count", "covered")}
    assert set(zip(refused["where"], refused.shims)) == expected
    assert all(text in done.stdout for text in ("- train.py:11: The 310P has no float32 broadcast", "init_sync=False"))
    assert "src_data_rank=None" in done.stdout and (tmp_path / "out" / "traffic.png").stat().st_size


def test_two_nodes_agree_on_the_run(tmp_path):
    (tmp_path / "idle.py").write_text("")  # which never makes a store of its own
    torchrun = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    commands = (f"{torchrun} --node-rank {node} -m spkit trace --out {node} idle.py" for node in "01")
    for node in [subprocess.Popen([sys.executable, *command.split()], cwd=tmp_path) for command in commands]:
        node.wait(PATIENCE_S)
    first, second = (files.read_run(files.path_of(tmp_path / str(rank), rank)) for rank in range(2))
    assert first == second != ""


def test_a_hang_that_is_interrupted_after_a_rank_was_killed(tmp_path):
    (tmp_path / "hangs.py").write_text(HANGS)
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, "-m", "spkit", "trace", "--out", ".", "hangs.py"]
    first, second = (
        subprocess.Popen(
            command, cwd=tmp_path, env=os.environ | shared | {"RANK": rank}, stdout=subprocess.PIPE, text=True
        )
        for rank in "01"
    )
    with first, second:
        try:
            eventually(lambda: (path := tmp_path / "rank0.jsonl").exists() and "broadcast" in path.read_text())
            scripts = [psutil.Process(parent.pid).children()[0] for parent in (first, second)]
            scripts[0].suspend()  # so that it stays stuck when its peer goes
            second.kill()
            first.send_signal(signal.SIGINT)
            shown = first.communicate(timeout=PATIENCE_S)[0]
        finally:
            first.kill()
            second.kill()
    eventually(lambda: all(map(has_ended, scripts)))
    assert first.returncode == 1 and "name no run" not in shown
    assert "first disagree at call 2 of the group of ranks 0-1: not every rank made it" in shown
    assert "rank 0: hangs.py:4, broadcast of float32 [3], with root 1" in shown
    assert re.search(r"rank 1: never made it.*hangs\.py:3, all_reduce", shown)
    assert "On rank 0 the script was told to stop" in shown and "On rank 1 the script has no recorded end" in shown


def record(folder, script, ranks=3, chip=None, through=()):
    """Calls that differ would hang real ranks, so each rank in turn runs on torch's backend that moves nothing."""
    folder.mkdir(exist_ok=True)
    store = dist.HashStore()
    for rank in range(ranks):
        files.begin(path := files.path_of(folder, rank), "script.py", ranks, chip.title if chip else "", through)
        (recorder := Recorder(path, chip, through)).join_run(store)
        with pytest.MonkeyPatch.context() as patch, fake_rank(rank, ranks), recorder:
            patch.setenv("RANK", str(rank))
            script(rank)
        files.append(path, "end", {"status": 0})
    return Summary(folder)


def swapped(rank):
    def weights():
        dist.all_reduce(torch.ones(4))

    def biases():
        dist.all_reduce(torch.ones(4))

    for call in (biases, weights) if rank == 2 else (weights, biases):
        call()


def pipeline(rank, last_size=2):
    for _ in range(2):
        if rank:
            dist.recv(torch.ones(last_size if rank == 2 else 2), rank - 1)
        if rank < 2:
            dist.send(torch.ones(2), rank + 1)
    for root in range(3):
        if rank == root:
            dist.broadcast(torch.ones(1), root)
        else:
            dist.broadcast(torch.empty(1), root)


def uneven(rank, room):
    dist.all_to_all_single(torch.ones(3 * room), torch.ones(3), [room] * 3, [0, 1, 2])


DIFFERENCES = {
    "kind": lambda rank: dist.barrier() if rank else dist.all_reduce(torch.ones(1)),
    "reduction": lambda rank: dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM),
    "dtype": lambda rank: dist.all_reduce(torch.ones(1).int() if rank else torch.ones(1)),
    "root": lambda rank: dist.broadcast(torch.ones(1), rank),
    "size": lambda rank: dist.all_gather([torch.ones(rank + 1)] * 3, torch.ones(rank + 1)),
    "size of a send": lambda rank: pipeline(rank, last_size=3),
    "size of a split": lambda rank: uneven(rank, 1),
    "order": swapped,
    "": lambda rank: rank == 1 or dist.barrier(),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_first_call_that_differs_is_found(tmp_path, name):
    if name == "reduction" and torch.__version__ < "2.8":
        pytest.skip("torch 2.7 hides it from a mode")
    summary = record(tmp_path, lambda rank: (dist.all_reduce(torch.ones(2)), DIFFERENCES[name](rank)))
    meeting, what = summary.disagreement
    assert not summary.ok and what == name.partition(" ")[0] and meeting.number == (1 if "send" in name else 2)


def test_ranks_that_rightly_do_different_things_agree(tmp_path):
    def script(rank):
        pipeline(rank)
        uneven(rank, rank)
        dist.scatter(torch.ones(2), None if rank else [torch.ones(2)] * 3, 0)
        pair = dist.new_group([0, 2])
        for _ in range(0 if rank == 1 else 5):
            dist.all_reduce(torch.ones(2), group=pair)

    summary = record(tmp_path, script)
    assert summary.ok and summary.traffic == [
        [0, 16 + 4 + 4 + 8, 4 + 8 + 8 + 40],
        [4, 0, 16 + 4 + 8],
        [4 + 40, 4 + 4, 0],
    ]


def test_the_shims_cover_only_names_that_are_looked_up_at_the_call(tmp_path):
    def script(rank):
        imported_earlier(torch.ones(1).long())
        with assume("310p", on_cpu=True), shims():
            dist.broadcast(torch.ones(1), 0)
        dist.broadcast_object_list([1], 0) if rank == 0 else None
        dist.all_reduce(torch.ones(2, 2).T)

    refusals = record(tmp_path, script, 1, CHIPS["310p"]).refusals
    assert [(site.kind, refusal.shims) for site, refusal in refusals.items()] == [
        ("all_reduce", "bypassed"),
        ("broadcast", "covered"),
        ("broadcast", "covered"),
        ("all_reduce", ""),
    ]


def test_a_ranks_memory_does_not_grow_with_the_steps(tmp_path):
    blocks = []

    def script(rank):
        for _ in range(4):
            for _ in range(250):
                dist.all_reduce(torch.ones(1))
            gc.collect()
            blocks.append(sys.getallocatedblocks())

    assert [total.calls for total in record(tmp_path, script, 1).by_line.values()] == [1000]
    # Whatever was kept of a call would take a block or more, in every round. Other tests' threads disturb only some.
    assert min(after - before for before, after in pairwise(blocks)) < 125


def sent_by_rank(folder):
    with (folder / "calls.csv").open() as file:
        return [(row["rank"], row["bytes_sent"]) for row in csv.DictReader(file)]


def test_a_file_of_another_run_is_refused_whatever_the_mtimes(tmp_path, capsys):
    for folder in (tmp_path, tmp_path / "other"):
        record(folder, lambda rank: dist.all_reduce(torch.ones(3)))
    os.utime(tmp_path / "rank1.jsonl", (0, 0))
    assert Summary(tmp_path).ok
    shutil.copy(tmp_path / "other" / "rank2.jsonl", tmp_path)
    assert main(["trace", str(tmp_path)]) == 1 and "rank 2 are not of the same run" in capsys.readouterr().out
    assert sent_by_rank(tmp_path) == [("0", "16"), ("1", "16")]


@pytest.mark.parametrize("after", ["", "\n", '{"end":{"status":1}}\n'])
def test_the_calls_before_a_cut_line_are_reported(tmp_path, after):
    record(tmp_path, lambda rank: [dist.all_reduce(torch.ones(3)) for _ in range(2)], ranks=2)
    *whole, last_call, _ = (path := tmp_path / "rank1.jsonl").read_text().splitlines(keepends=True)
    path.write_text("".join(whole) + last_call[:40] + after)
    summary = Summary(tmp_path)
    assert summary.traffic == [[0, 24], [12, 0]] and not summary.ok and not summary.disagreement
    assert "rank1.jsonl is cut short or damaged at line 4" in paragraphs(summary, tmp_path)[-1]


def test_format_1_opens_whole(tmp_path, capsys):
    """The files are as commit 4272921 wrote them."""
    shutil.copytree(Path(__file__).parent / "data" / "trace_format_1", tmp_path, dirs_exist_ok=True)
    os.utime(tmp_path / "rank1.jsonl", (0, 0))
    assert main(["trace", str(tmp_path)]) == 1
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("60 B in 6 calls", "calls agree", "no float32 broadcast", "name no run"))
    assert sent_by_rank(tmp_path) == [("0", "16"), ("0", "0"), ("0", "8"), ("1", "16"), ("1", "12"), ("1", "8")]


def test_a_name_like_a_formula_stays_text(tmp_path):
    summary = record(tmp_path, lambda rank: exec(compile("dist.barrier()", "=2+2", "exec")), ranks=1)
    write_csv(summary, tmp_path / "calls.csv")
    assert pd.read_csv(tmp_path / "calls.csv").file.tolist() == ["'=2+2"]


@pytest.mark.parametrize(
    ("through", "lines", "unmatched"),
    [
        ([], [("comm.py", 2)], []),
        (["reduce"], [("comm.py", 3)], []),
        (["reduce", "logged"], [("model.py", 1), ("model.py", 2)], []),
        (["lib/comm.py"], [("model.py", 1), ("model.py", 2)], []),
        (["lib/"], [("model.py", 1), ("model.py", 2)], []),
        (["li", "reduc", "logged"], [("comm.py", 2)], ["li", "logged", "reduc"]),
    ],
)
def test_a_call_is_charged_to_its_helpers_caller(tmp_path, monkeypatch, through, lines, unmatched):
    monkeypatch.chdir(tmp_path)
    Path("lib").mkdir()
    Path("lib/comm.py").write_text("import torch\ndef reduce(): torch.distributed.barrier()\ndef logged(): reduce()\n")
    Path("model.py").write_text("logged()\nlogged()\n")
    helpers = runpy.run_path(str(tmp_path / "lib/comm.py"))
    summary = record(tmp_path, lambda rank: runpy.run_path("model.py", helpers), ranks=1, through=through)
    assert [(Path(site.file).name, site.line) for site in summary.by_line] == lines
    assert re.findall(r"--through (\S+) matched nothing", paragraphs(summary, tmp_path)[-1]) == unmatched
    assert summary.ok == (not unmatched)


def test_what_cannot_be_counted_is_noted_and_the_script_goes_on(tmp_path):
    summary = record(tmp_path, lambda rank: (dist.all_reduce(torch.eye(2).to_sparse()), dist.barrier()), 1, CHIPS["a2"])
    assert "sparse" in next(iter(summary.unseen)) and len(summary.by_line) == 1 and not summary.ok


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ("none.py", "no script"),
        (".", "has no rank0.jsonl"),
        (f"--chip 950 {__file__}", "unknown"),
        ("--through f .", "nothing else"),
    ],
)
def test_bad_arguments(arguments, match, capsys):
    assert main(["trace", *arguments.split()]) == 2 and match in capsys.readouterr().err
