import ctypes
import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from support import PATIENCE_S, SUBGROUP, eventually, has_ended, interrupted_once, peek, when_idle

import spkit
from spkit.meter.stacks import main_threads_stack
from spkit.ranks.devices import subgroup
from spkit.ranks.link import Link, WrongKey


def count():
    dist.all_reduce(total := torch.ones(1, device=spkit.current_device()))
    return int(total)


def test_results_come_by_rank_from_other_processes(ranks):
    found = ranks.run(lambda a, fn: (dist.get_rank() * a + fn, os.environ["LOCAL_RANK"], os.getpid()), 10, fn=1)
    assert [result[:2] for result in found] == [(1, "0"), (11, "1"), (21, "2"), (31, "3")]
    assert len({os.getpid(), *(result[2] for result in found)}) == 5
    assert ranks.run(os.getpid) == [result[2] for result in found]
    assert ranks.run(torch.get_num_threads) == [max(1, len(psutil.Process().cpu_affinity()) // 4)] * 4


def test_forked_ranks_draw_different_numbers():
    with spkit.Ranks(2) as fresh:  # other tests seed the shared ones
        assert all(fresh.run(lambda: "pandas" in sys.modules))  # before the fork, and so outside any deadline
        assert len(set(fresh.run(lambda: torch.rand(2).sum().item()))) == 2


def test_a_cells_function_may_name_torch_ops(ranks):
    cell = {"torch": torch, "__name__": "__main__"}
    exec("def fn(): return torch.ops.spkit.maybe_chunk_residual(torch.arange(4), 1, 2).tolist()", cell)
    assert ranks.run(cell["fn"]) == [[2, 3]] * 4


FAULTS = {
    "raises": (lambda: 1 / 0, "raised", r"ZeroDivisionError(?s:.*)1 / 0"),
    "calls exit": (lambda: sys.exit(3), "raised", "SystemExit"),
    "exits": (lambda: os._exit(3), "died", "status 3"),
    "is killed": (lambda: os.kill(os.getpid(), signal.SIGKILL), "died", "SIGKILL"),
    "crashes": (lambda: ctypes.string_at(0), "died", r"SIGSEGV(?s:.*)string_at"),
    "sleeps": (lambda: time.sleep(9999), "stuck", r"time\.sleep\(9999\)"),
    "holds the GIL": (lambda: ctypes.PyDLL(None).sleep(9999), "stuck", "does not answer"),
    "returns early": (lambda: "skip", "stuck", "returned without entering"),
}


def _with_fault(name, members):
    group = subgroup(members)
    if dist.get_rank() in members and not (dist.get_rank() == 2 and FAULTS[name][0]()):
        dist.all_reduce(torch.ones(1), group=group)


def _in_two_groups_of_a_pair(are_swapped):
    groups = [dist.new_group([2, 3]) for _ in range(2)]
    if dist.get_rank() >= 2:
        for group in groups[::-1] if are_swapped and dist.get_rank() == 3 else groups:
            dist.all_reduce(torch.ones(1), group=group)


def test_a_deadlock_of_two_ranks_is_not_put_down_to_a_third(gloo):
    gloo.run(_in_two_groups_of_a_pair, False)
    with when_idle(gloo, 1), pytest.raises(spkit.RankError, match=r"Rank 2 was stuck.*It and rank 3 have each"):
        gloo.run(_in_two_groups_of_a_pair, True)


@pytest.mark.parametrize(("name", "members"), [*((name, range(4)) for name in FAULTS), ("sleeps", SUBGROUP)])
def test_the_rank_at_fault_is_named_and_the_next_call_works(gloo, name, members):
    _, kind, match = FAULTS[name]
    gloo.run(_with_fault, "raises", range(1))  # so that importing this file is not on the clock
    with when_idle(gloo, 1 if kind == "stuck" else PATIENCE_S), pytest.raises(spkit.RankError, match=match) as caught:
        gloo.run(_with_fault, name, members)
    assert (caught.value.rank, caught.value.kind) == (2, kind)
    assert gloo.run(count) == [4] * 4


def _both_send_first():
    if dist.get_rank() < 2:
        dist.send(torch.ones(1), 1 - dist.get_rank())


def test_a_rank_with_nothing_to_send_is_not_blamed_for_its_peers_deadlock(gloo):
    gloo.run(_with_fault, "raises", range(1))
    with when_idle(gloo, 1), pytest.raises(spkit.RankError, match="in a send or a receive") as caught:
        gloo.run(_both_send_first)
    assert caught.value.rank == 0


def _raise_between_two_halos():
    rank = dist.get_rank()
    for step in range(2):
        if step and rank == 1:
            raise IndexError("bad halo")
        sends = [dist.isend(torch.ones(1), rank + 1)] if rank < 3 else []
        for handle in sends + ([dist.irecv(torch.ones(1), rank - 1)] if rank else []):
            handle.wait()


def test_peers_that_wait_for_a_send_of_a_rank_that_raised_are_not_waited_for(gloo):
    with gloo.deadline(9999, extensions=1), pytest.raises(spkit.RankError, match="Rank 1 raised IndexError"):
        gloo.run(_raise_between_two_halos)


def test_ranks_stay_warm_when_all_raise_together(ranks):
    before = ranks.run(os.getpid)
    with pytest.raises(spkit.RankError, match="KeyError"):
        ranks.run(lambda: {}[count()])
    with pytest.raises(spkit.RankError, match="pickle"):
        ranks.run(threading.Lock)
    assert ranks.run(os.getpid) == before


def test_a_rank_killed_between_calls_is_replaced(gloo):
    victim = psutil.Process(gloo.run(os.getpid)[1])
    victim.kill()
    eventually(lambda: any(event.kind == "exit" for event in peek(gloo._pool.events)))
    assert gloo.run(count) == [4] * 4


def test_an_interrupt_stops_the_work(gloo, tmp_path):
    processes = [psutil.Process(pid) for pid in gloo.run(os.getpid)]
    with interrupted_once(marker := tmp_path / "working"):
        gloo.run(lambda: marker.touch() or time.sleep(9999))
    eventually(lambda: all(map(has_ended, processes)))
    assert gloo.run(count) == [4] * 4


def test_what_ranks_print_arrives(ranks, capsys):
    ranks.run(lambda: (print("from", dist.get_rank(), end=""), os.write(1, b"below Python\n")))
    shown = capsys.readouterr()
    assert sorted(shown.out.splitlines()) == [f"[rank {rank}] from {rank}" for rank in range(4)]
    assert "[rank 3] below Python" in shown.err


def test_nothing_listens_beyond_loopback(gloo):
    processes = [psutil.Process(), *map(psutil.Process, gloo.run(os.getpid))]
    listening = {c.laddr.ip for p in processes for c in p.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1"}


def test_killing_the_kernel_leaves_nothing_and_spares_another_notebook(gloo, tmp_path):
    script = (
        "import ctypes, spkit, subprocess\n"
        "ranks = spkit.Ranks(2)\n"
        "ranks.run(lambda: subprocess.Popen(['sleep', '9999']).pid)\n"
        "print(flush=True)\n"
        "ranks.run(lambda: ctypes.PyDLL(None).sleep(9999))\n"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as kernel:
        kernel.stdout.readline()
        family = psutil.Process(kernel.pid).children(recursive=True)
        assert len(family) == 5 and gloo.run(count) == [4] * 4
        kernel.kill()
    eventually(lambda: all(map(has_ended, family)))
    assert not list(tmp_path.glob("spkit-*")) and gloo.run(count) == [4] * 4


def test_a_link_needs_the_same_key_at_both_ends():
    with socket.create_server(("127.0.0.1", 0)) as server:
        errors = []

        def connect():
            with pytest.raises(WrongKey) as caught:
                Link(socket.create_connection(server.getsockname()), b"theirs", driver=False, silence_s=None)
            errors.append(caught.value)

        (worker := threading.Thread(target=connect)).start()
        with pytest.raises(WrongKey):
            Link(server.accept()[0], b"ours", driver=True, silence_s=None)
        worker.join()
    assert errors


@pytest.mark.parametrize(("args", "match"), [((0,), "world_size"), ((65,), "limit of 64"), ((2, "gpu"), "device")])
def test_bad_arguments(args, match):
    with pytest.raises(ValueError, match=match):
        spkit.Ranks(*args)


def test_an_edited_module_reaches_the_ranks(gloo, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for answer in (1, 22):
        (tmp_path / "being_ported.py").write_text(f"ANSWER = {answer}")
        assert gloo.run(lambda: __import__("being_ported").ANSWER) == [answer] * 4


def test_a_module_comes_from_the_same_file_as_here(gloo, tmp_path, monkeypatch):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "twice_named.py").write_text(f"def where(): return {folder!r}")
        monkeypatch.syspath_prepend(tmp_path / folder)
        assert gloo.run(__import__("twice_named").where) == [folder] * 4
        del sys.modules["twice_named"]


def test_ranks_close_while_a_fork_of_the_kernel_lives():
    script = (
        "import multiprocessing, spkit\n"
        "ranks = spkit.Ranks(1)\n"
        "with multiprocessing.get_context('fork').Pool(1): ranks.close()\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=PATIENCE_S)


def test_a_class_from_a_cell_can_be_compiled(gloo):
    cell = {"__name__": "__main__"}
    source = """
import torch
class Inner(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)
def fn():
    return torch.compile(torch.nn.Sequential(Inner()), backend="eager", fullgraph=True)(torch.tensor(-1.0)).item()
"""
    exec(source, cell)
    assert gloo.run(cell["fn"]) == [0] * 4


def test_a_deadline_is_extended_for_ranks_that_compute_and_not_for_ranks_that_wait(gloo):
    def compute(seconds):
        stop = time.monotonic() + seconds
        while time.monotonic() < stop:
            pass

    gloo.run(int)
    with when_idle(gloo):
        assert gloo.run(compute, 2) == [None] * 4
        with pytest.raises(spkit.RankError, match="deadline of 1 s"):
            gloo.run(time.sleep, 60)


def test_a_progress_bar_is_shown_as_it_goes(gloo, monkeypatch):
    def fn():
        for step in range(20_000 if dist.get_rank() == 0 else 0):
            print(f"step {step}", end="\r")

    writes = []
    monkeypatch.setattr("sys.stdout", SimpleNamespace(write=writes.append))
    gloo.run(fn)
    assert writes == [f"[rank 0] step {step}\r" for step in range(20_000)]


def test_a_folder_of_tests_that_is_not_on_the_path_is_found(gloo2, tmp_path, monkeypatch):
    """As under pytest's --import-mode=importlib."""
    (tmp_path / "own_tests").mkdir()
    (tmp_path / "own_tests/helpers.py").write_text("def answer(): return 7")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        helpers = __import__("own_tests.helpers").helpers
    assert gloo2.run(helpers.answer) == [7, 7]


def test_no_garbage_is_collected_while_the_main_threads_stack_is_read():
    collected_in, threshold = set(), gc.get_threshold()

    def note(phase, info):
        collected_in.add(sys._getframe(1).f_code.co_name)

    def read_below(depth):  # Python makes these frames into objects only when they are read
        if depth:
            return read_below(depth - 1)
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(main_threads_stack).result()

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        stack = read_below(20)
    finally:
        gc.set_threshold(*threshold)
        gc.callbacks.remove(note)
    assert collected_in and "walk_stack" not in collected_in
    assert gc.isenabled() and sys._getframe() in dict(stack)
