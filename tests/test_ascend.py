"""The chips' table, its emulation, the shims against native gloo, and the doctor."""

import inspect
import os
import subprocess
import sys
import time
import warnings
from contextlib import nullcontext
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from support import (
    SUBGROUP,
    on,
    refused,
    shorten_timings,
    when_idle,
)

import spkit
from spkit import compat
from spkit.ascend import CHIPS, UnsupportedCollective, emulate, find_chip, shims
from spkit.cli import main
from spkit.doctor import probes as doctor
from spkit.doctor import timing
from spkit.doctor.findings import Curve, load_timings, save_findings
from spkit.layout.chips import can, from_soc_version
from spkit.ranks.devices import subgroup

needs_reduce_op_under_a_mode = pytest.mark.skipif(torch.__version__ < "2.8", reason="torch 2.7 hides it from a mode")
OPS = ("SUM", "MAX", "MIN", "PRODUCT")
DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e5m2".split()  # noqa: SIM905
LAYOUTS = {
    "plain": lambda x: x,
    "scalar": lambda x: x[0, 0],
    "one": lambda x: x[:1, 1],
    "empty": lambda x: x[:0],
    "strided": lambda x: x.T[::2],
}


@pytest.mark.parametrize(
    ("chip", "call", "allowed"),
    [
        ("310p", ("all_to_all", "float16", 4), True),
        ("310p", ("all_to_all", "float16", 5), False),
        ("310p", ("all_gather", "int64", 32), True),
        ("310p", ("all_gather", "int64", 33), False),
        ("310p", ("all_gather", "bfloat16", 2), False),
        ("310p", ("all_reduce", "int16", 2, "sum"), True),
        ("310p", ("all_reduce", "int16", 2, "max"), False),
        ("310p", ("all_reduce", "bool", 2, "sum"), True),
        ("310p", ("reduce_scatter", "bool", 2, "sum"), False),
        ("310p", ("all_reduce", "float32", 2, "avg"), True),
        ("910a", ("all_to_all", "float32", 6), False),
        ("910a", ("all_to_all", "float32", 8), True),
        ("910a", ("all_gather_uneven", "float32", 2), True),
        ("910a", ("reduce", "bool", 2, "max"), True),
        ("910a", ("all_reduce", "int64", 2, "sum"), True),
        ("a2", ("all_reduce", "bfloat16", 2, "product"), False),
        ("a3", ("all_reduce", "float64", 2, "sum"), False),
        ("a3", ("all_reduce", "int32", 2, "band"), False),
    ],
)
def test_the_table(chip, call, allowed):
    assert can(CHIPS[chip], *call) == allowed


def test_finding_a_chip():
    assert [getattr(from_soc_version(v), "name", None) for v in (104, 202, 220, 240, 251)] == [
        "910a",
        "310p",
        "a2",
        None,
        "a3",
    ]
    assert find_chip("Ascend310P") is CHIPS["310p"]
    parts = {"Ascend310P3": "310p", "910B4-1": "a2", "910b2c": "a2", "910C": "a3", "Ascend910_9391": "a3"}
    assert {part: find_chip(part).name for part in parts} == parts
    with pytest.raises(ValueError, match=r"chip must be one of.*'Ascend950' is unknown.*spkit doctor"):
        find_chip("Ascend950")
    with pytest.raises(ValueError, match="names two chips"):
        find_chip("910b")
    with pytest.raises(UnsupportedCollective, match="one server"):
        CHIPS["310p"].require_servers(2)


def test_emulation_reaches_below_the_shims(gloo):
    def fn():
        from test_meter import hidden_all_reduce
        from torch.distributed import broadcast as imported_earlier

        x, counts = torch.ones(4), torch.ones(4, dtype=torch.int64)
        gathered = spkit.all_gather(torch.ones(1, dtype=torch.bfloat16, requires_grad=True), 4)
        with emulate("310p"), shims():
            assert compat.is_310p()
            for call, match in (
                (lambda: imported_earlier(x, 0), "no float32 broadcast. Such a call bypasses the shims"),
                (
                    lambda: functional.all_reduce(counts, "sum", dist.group.WORLD),
                    "no int64 all_reduce.*bypasses the shims",
                ),
                (lambda: hidden_all_reduce(x.double()), "no float64 all_reduce"),
                (lambda: gathered.sum().backward(), "no bfloat16"),
                (lambda: dist.send(x, (dist.get_rank() + 1) % 4), "no send"),
                (lambda: dist.all_gather([x[:rank] for rank in range(4)], x[: dist.get_rank()]), "empty piece"),
                (lambda: dist.all_to_all_single(x, x), "over its input"),
                (lambda: dist.all_gather([x[:2].clone() for _ in range(4)], x[::2]), "contiguous"),
                (lambda: spkit.attention(*[torch.ones(1, 1, 4, 8).bfloat16()] * 3), "Use float16"),
            ):
                refused(call, match, UnsupportedCollective)
            with pytest.raises(UnsupportedCollective, match="dense tensors only"):
                dist.all_reduce(x.to_sparse())
            dist.barrier()
        assert not compat.is_310p()

    gloo.run(fn)


@needs_reduce_op_under_a_mode
def test_emulation_knows_the_reduction(gloo):
    def fn():
        with emulate("a2"):
            refused(lambda: dist.all_reduce(torch.ones(1).int(), dist.ReduceOp.BOR), "bor", UnsupportedCollective)

    gloo.run(fn)


def _differential(rank, group, route):
    """Each call through the shims on an emulated 310P, and natively, on a dense copy that gloo can take."""
    size, generator = dist.get_world_size(group), torch.Generator().manual_seed(rank)
    source = dist.get_process_group_ranks(group or dist.group.WORLD)[size - 1]
    for index, (name, layout) in enumerate(product(DTYPES, LAYOUTS.values())):
        dtype = getattr(torch, name)
        bits = torch.randint(2 if name == "bool" else 256, (3, 5 * dtype.itemsize), generator=generator).byte()
        if dtype.is_floating_point:
            bits.view(dtype)[0, :2] = torch.tensor([-0.0, float("nan")]).to(dtype)
        expected, native = bits.clone(), bits.clone()
        dist.broadcast(native, source, group)
        layout(expected.view(dtype)).copy_(layout(native.view(dtype)))
        with emulate("310p"), shims(route):
            root = {"src": source} if index % 2 else {"group_src": size - 1}
            handle = dist.broadcast(layout(bits.view(dtype)), group=group, async_op=index % 3 == 0, **root)
        assert handle.wait() if index % 3 == 0 else handle is None
        assert torch.equal(bits, expected), name

    for op, layout, spread in product(OPS, LAYOUTS.values(), (2**63 - 1, 3)):
        got = torch.randint(-spread, spread, (7, 9), generator=generator)
        expected, native = got.clone(), got.clone()
        dist.all_reduce(native, getattr(dist.ReduceOp, op), group)
        layout(expected).copy_(layout(native))
        with emulate("310p"), shims(route):
            assert dist.all_reduce(layout(got), getattr(dist.ReduceOp, op), group, async_op=True).wait()
        assert torch.equal(got, expected), op

    objects, floats = [{"from": rank}], torch.ones(2, 3)
    with emulate("310p"), shims(route):
        dist.broadcast_object_list(objects, source, group)
        dist.all_reduce(floats[:, 0], group=group)
    assert objects == [{"from": size - 1}] and floats.tolist() == [[size, 1, 1]] * 2


@pytest.mark.quick
@pytest.mark.parametrize("route", ["gather", "lean"])
@pytest.mark.parametrize("members", [range(2, 4), SUBGROUP, range(8)])
def test_shims_match_native_gloo(gloo8, members, route):
    on(gloo8, members, _differential, route)


@pytest.mark.parametrize("route", ["gather", "lean"])
def test_upstreams_faults(gloo, route):
    def fn():
        rank, group = dist.get_rank(), subgroup(SUBGROUP)
        total, least, large, mine = (torch.tensor([n]) for n in (rank + 1, rank + 1, (2**53 + 1) * (rank == 1), rank))
        with emulate("310p"), shims(route), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own, for a caller outside the group
            assert isinstance(dist.all_reduce(total, async_op=True), compat.NullHandle)
            dist.all_reduce(least, dist.ReduceOp.MIN)
            dist.all_reduce(large)
            dist.broadcast(mine, 1, group)
            dist.all_reduce(mine, group=group)
        return [x.item() for x in (total, least, large, mine)]

    assert gloo.run(fn) == [[10, 1, 2**53 + 1, 3 * (rank > 0)] for rank in range(4)]


def test_without_a_310p_the_native_call_runs(gloo):
    def fn():
        with shims(), spkit.Meter() as meter:
            dist.broadcast(torch.ones(2), 0)
            dist.all_reduce(torch.ones(2, dtype=torch.int64))
        return [call.kind for call in meter.calls]

    assert gloo.run(fn) == [["broadcast", "all_reduce"]] * 4


def test_patching_is_idempotent_and_reversible():
    native = dist.broadcast, dist.all_reduce
    compat.communication_adaptation_310p()
    undo = compat.communication_adaptation_310p()
    try:
        with shims("lean"):
            pass
        for ours, theirs in zip((dist.distributed_c10d.broadcast, dist.all_reduce), native):
            assert ours is not theirs
            defaults = [{k: p.default for k, p in inspect.signature(f).parameters.items()} for f in (ours, theirs)]
            assert list(defaults[0].items()) == list(defaults[1].items())
    finally:
        undo()
    assert (dist.broadcast, dist.distributed_c10d.all_reduce) == native


@pytest.mark.parametrize(("world_size", "units"), [(4, [4, 4, 4, 1, 2, 2]), (8, [8, 8, 8, 2, 3, 2])])
def test_bytes_of_each_route(gloo8, world_size, units):
    def fn(rank, group):
        x = torch.ones(64, dtype=torch.int64)
        with emulate("310p"):
            for route in ("gather", "lean"):
                for op in (None, dist.ReduceOp.SUM, dist.ReduceOp.MAX):
                    with shims(route), spkit.Meter() as meter:
                        dist.broadcast(x, 0, group) if op is None else dist.all_reduce(x, op, group)
                    yield meter.bytes_sent / x.nbytes / (world_size - 1)

    found = on(gloo8, world_size, lambda *args: list(fn(*args)))
    assert [sum(column) for column in zip(*found)] == pytest.approx(units)


@needs_reduce_op_under_a_mode
def test_the_doctor_finds_the_emulated_table(gloo, monkeypatch, capsys):
    monkeypatch.setattr("spkit.cli.doctor.Ranks", lambda *args, **kwargs: nullcontext(gloo))
    assert main(["doctor", "--device", "cpu", "--chip", "310p"]) == 0
    differences = capsys.readouterr().out.partition("differ from the table:")[2]
    listed = [line for line in differences.splitlines() if line.startswith("- ")]
    assert listed and all(
        line.startswith("- int16") or line.endswith(" all_gather_uneven") for line in listed
    )  # gloo's


def test_the_doctor_survives_bad_hardware_and_its_result_overrules_the_table(gloo, tmp_path):
    def flaky(collective, dtype, op):
        if dist.get_rank() == 1 and dtype == "int8":
            os.abort() if op else time.sleep(60)
        return doctor.try_collective(collective, dtype, op) and collective != "all_to_all"

    entries = [
        ("all_gather", "int8", ""),
        ("all_reduce", "int8", "max"),
        ("all_to_all", "float32", ""),
        ("broadcast", "int64", ""),
    ]
    with when_idle(gloo):
        probes = list(doctor.survey(gloo, None, entries, flaky))
    assert (
        all(word in probe.fault for word, probe in zip(("stuck", "SIGABRT", "wrong values"), probes))
        and not probes[3].fault
    )
    doctor.as_found(CHIPS["310p"], probes, 4).save(tmp_path / "mine.json")
    mine = find_chip(tmp_path / "mine.json")
    assert can(mine, "broadcast", "int64", 4) and not can(mine, "broadcast", "int64", 8)
    assert (
        spkit.Problem.of("gpt2", 8, 4, chip=mine).by_gather and not spkit.Problem.of("gpt2", 8, 2, chip=mine).by_gather
    )


def test_a_released_doctor_file_still_loads(tmp_path):
    (path := tmp_path / "mine.json").write_text(
        '{"format_version": 1, "chip": "310p", "ranks": 4, "worked": [["broadcast", "int64", ""]], '
        '"failed": [["all_to_all", "float16", ""]]}'
    )
    mine = find_chip(path)
    assert can(mine, "broadcast", "int64", 4) and not can(mine, "all_to_all", "float16", 4)
    assert load_timings(path) is None


def test_a_curve_is_interpolated_and_extended():
    curve = Curve("all_gather", "within", 2, (100, 1100), (1.0, 3.0))
    assert [curve.seconds_for(sent) for sent in (0, 100, 600, 1100, 2200)] == pytest.approx([1, 1, 2, 3, 6])


def test_the_doctor_times_links_within_and_between_servers(gloo, tmp_path, monkeypatch):
    monkeypatch.setattr(gloo, "hardware", [{**rank, "node": i // 2} for i, rank in enumerate(gloo.hardware)])
    gloo.run(shorten_timings)
    save_findings(path := tmp_path / "mine.json", None, timings := timing.time_ranks(gloo, None))
    assert load_timings(path) == timings and timings.servers == 2 and timings.matmul_tflops["float32"] > 0
    found = {(curve.collective, curve.link, curve.ranks): curve.bytes_sent for curve in timings.curves}
    sent = {"all_gather": (512, 2048), "all_to_all": (512, 2048), "all_reduce": (1024, 4096)}
    assert found == {(name, link, 2): sizes for name, sizes in sent.items() for link in ("within", "between")}
    with pytest.raises(ValueError, match="holds only timings"):
        find_chip(path)


def test_an_absent_device_is_an_error():
    absent = "npu" if torch.cuda.is_available() else "cuda"
    with pytest.raises(ValueError, match=f'device is "{absent}", but torch finds no such device'):
        spkit.Ranks(1, absent)


@pytest.mark.parametrize("autoload", ["1", "0"])
def test_torch_npu_without_cann(tmp_path, autoload):
    """A stand-in package that fails to load as torch-npu does, through torch's real autoloading."""
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch-npu\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
    done = subprocess.run([sys.executable, "-m", "spkit", "doctor"], env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "libhccl.so" in done.stderr and "set_env.sh" in done.stderr
    assert "Traceback" not in done.stderr
