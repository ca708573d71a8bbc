"""The code paths of an NPU, on the stand-in torch_npu, as a 310P and as an A2.

New ranks take seconds there, since they cannot be forked. So the test that ends the shared ones comes last.
"""

import json
import os
import signal
import sys
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import pytest
import torch
import torch.distributed as dist
from support import interrupted_once, refused, shorten_timings
from test_attention import every_strategy, verify
from torch.utils import backend_registration

import spkit
from spkit.checks.cases import prefill_cases
from spkit.cli import main
from spkit.cli.notebooks import shipped
from spkit.doctor.findings import load_timings
from spkit.layout.chips import can, find_chip
from spkit.layout.mask import Mask
from spkit.meter.internals import collectives_entered
from spkit.meter.replay import Recording
from spkit.meter.watch import UnknownCollective
from spkit.ops.blocks import blocks_for, visible_keys
from spkit.ops.kernels import Matmuls
from spkit.ops.tile import TileAttention
from spkit.oracle.attention_case import AttentionCase
from spkit.ranks import devices

pytestmark = pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch cannot make a device in Python",
)
STAND_IN = Path(__file__).parent / "stand_in"
TINY_MODEL = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
TINY_MODEL |= {"model_type": "llama", "hidden_size": 32, "intermediate_size": 32, "vocab_size": 8}
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each new rank would import all of the above


@contextmanager
def installed(chip, cards):
    """For the processes that start within the block. This one, like a notebook's kernel, never touches the device."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(STAND_IN), prepend=os.pathsep)
        patch.setenv("STAND_IN_CHIP", chip)
        patch.setenv("STAND_IN_CARDS", str(cards))
        yield


@pytest.fixture(scope="module", params=["310p", "a2"])
def npu(request, tmp_path_factory):
    with installed(request.param, cards := tmp_path_factory.mktemp("cards")):
        ranks = spkit.Ranks(2, "auto")
    with ranks:
        ranks.cards = cards
        yield ranks


@pytest.fixture
def only_on(npu, whole_zoo):
    """For slow tests, in which the chips differ only by what the quick ones try on both."""

    def choose(chip):
        if npu.chip != chip and not whole_zoo:
            pytest.skip("it runs on the other chip, and on both with --whole-zoo")

    return choose


def count():
    dist.all_reduce(total := torch.ones(1, dtype=torch.int64, device="npu"))  # by a shim on the 310P
    return total


def test_the_stand_in_is_as_awkward_as_an_npu(npu):
    def fn():
        x, threads = torch.ones(2, device="npu", requires_grad=True), []
        x.register_hook(lambda _: threads.append(threading.current_thread()))
        x.double().sum().backward()
        with pytest.raises(RuntimeError, match="same device"):
            torch.cat([x, torch.ones(2)])
        return x.double().dtype, threads[0] is threading.main_thread()

    assert npu.run(fn) == [(torch.float32, False)] * 2


def test_the_stand_in_refuses_what_torch_npu_does(npu):
    def fn():
        from torch_npu import hccl

        def takes(kind, ranks):
            with suppress(RuntimeError):
                return not hccl._refuse(kind, [x], ranks)
            return False

        x = torch.ones(2, 3, device="npu")
        with pytest.raises(RuntimeError, match="must be contiguous"):
            dist.all_gather([x.T.clone(), x.T.clone()], x.T)
        limits = (("allgather", 32), ("allgather_uneven", 4))
        return [takes(kind, most + more) for kind, most in limits for more in (0, 1)]

    assert npu.run(fn)[0] == [True, npu.chip == "a2"] * 2


def test_small_gradients_survive_a_chip_that_multiplies_in_fp16(npu):
    """The last rows of a sequence of 32,768 tokens, whose weights are about 1/S."""

    def fn(upstream_size):
        generator, mask = torch.Generator().manual_seed(0), Mask.of(32768)
        q, k, v, upstream = (torch.randn(1, rows, 1, 32, generator=generator) for rows in (64, 32768, 32768, 64))
        wide = [x.double().requires_grad_() for x in (q, k, v)]
        exact = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in wide)).transpose(1, 2)
        right = torch.autograd.grad(exact, wide, upstream_size * upstream.double())

        tile = TileAttention(Matmuls(), 32**-0.5, 32)
        blocks = blocks_for(visible_keys((range(64),), (range(32768),), mask), [1], tile.kernel)
        q, *kv, upstream = (x.to("npu") for x in (q, k, v, upstream_size * upstream))
        dq, dkv = tile.backward(q, kv, blocks, tile.forward(q, kv, blocks), upstream)
        return max(float((got.cpu() - x).norm() / x.norm()) for got, x in zip((dq, *dkv), right))

    for upstream_size in (1e-3, 1e-7):
        error = npu.run(fn, upstream_size)[0]
        assert 1e-4 < error < 1e-3 if npu.chip == "310p" else error < 1e-5  # fp16's own rounding is 3e-4


def test_a_long_sequence_and_narrow_values_are_judged(npu):
    problem = spkit.Problem.of(spkit.Geometry(2, 1, 16, 8), 600, 2, causal=True, chip=npu.chip)
    npu.run(lambda: verify(dist.get_rank(), None, AttentionCase(problem, most_scores=0), {"strategy": "ring"}))


@pytest.mark.parametrize("cann", [8, 9])
def test_a_batch_of_sends_is_metered_and_replayed_on_either_path(npu, cann):
    def fn():
        torch.npu.cann, rank = cann, dist.get_rank()
        mine, theirs = torch.full((5,), float(rank), device="npu"), torch.empty(5, device="npu")
        numbered = collectives_entered(dist.group.WORLD)
        with spkit.Meter() as meter:
            with Recording() as recording:
                pair = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
                dist.batch_isend_irecv(pair)[0].wait()
            recording.replay()()
        numbered = collectives_entered(dist.group.WORLD) - numbered
        return theirs[0].item(), [call.bytes_sent for call in meter.calls], meter.complete, bool(numbered)

    if npu.chip == "310p":
        with pytest.raises(spkit.RankError, match="HCCL function error: send"):
            npu.run(fn)
    else:
        assert npu.run(fn) == [(other, [20, 0, 20, 0], True, cann == 8) for other in (1, 0)]


def test_ranks_bind_their_cards(npu):
    assert (npu.device, npu.hardware[1]["device_name"]) == (
        "npu",
        {"310p": "Ascend310P3", "a2": "Ascend910B3"}[npu.chip],
    )
    assert npu.run(lambda: (torch.npu.card, torch.npu.jit_compile)) == [(0, False), (1, False)]
    assert [(x.device.type, x.item()) for x in npu.run(count)] == [("cpu", 2)] * 2


def test_each_backend_numbers_its_calls(npu):
    """Blame goes by these numbers, and the group itself has none where it has two backends."""

    def fn():
        before = collectives_entered(dist.group.WORLD)
        dist.all_reduce(torch.ones(1, device="npu"))
        between = collectives_entered(dist.group.WORLD)
        dist.all_reduce(torch.ones(1))
        return between - before, collectives_entered(dist.group.WORLD) - between

    assert npu.run(fn) == [(1, 1)] * 2


def test_a_refusal_keeps_the_ranks(npu):
    before = npu.run(os.getpid)
    with pytest.raises(spkit.RankError, match="HCCL function error"):
        npu.run(lambda: dist.all_reduce(count().short(), dist.ReduceOp.PRODUCT))
    assert npu.run(os.getpid) == before


def test_the_doctor_passes_a_healthy_chip_without_a_restart(npu, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("spkit.cli.doctor.Ranks", lambda *args, **kwargs: nullcontext(npu))
    npu.run(shorten_timings)
    starts = npu.starts
    assert main(["doctor", "--save", str(tmp_path / "mine.json")]) == 0 and npu.starts == starts
    rows = {line.split("  ")[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    mine, timings = find_chip(tmp_path / "mine.json"), load_timings(tmp_path / "mine.json")
    if npu.chip == "310p":
        assert sorted(rows["broadcast"]) == ["-"] * 8 + ["no"]
        assert {entry[0] for entry in mine.worked - mine.allowed} == {"gather"}  # by all-gather, where there is gloo
    else:
        assert "The ranks agree with the table." in rows
    assert can(mine, "all_to_all", "float16", 2) and can(mine, "broadcast", "int8", 2) == (npu.chip == "a2")
    assert len(timings.curves) == 3 and ("bfloat16" in timings.matmul_tflops) == (npu.chip == "a2")


def test_the_doctor_fails_an_all_to_all_that_cannot_take_an_empty_rank(npu, monkeypatch, capsys):
    def patch(is_broken):
        def even_only(output, input, receive=None, send=None, group=None):
            assert not send, "a count of 0"
            dist.distributed_c10d.all_to_all_single(output, input, group=group)

        dist.all_to_all_single = even_only if is_broken else dist.distributed_c10d.all_to_all_single

    monkeypatch.setattr("spkit.cli.doctor.Ranks", lambda *args, **kwargs: nullcontext(npu))
    monkeypatch.setattr("spkit.doctor.probes.survey.__defaults__", ([("all_to_all", "float32", "")], None))
    npu.run(patch, True)
    try:
        assert main(["doctor", "--only", "probes"]) == 1 and "a count of 0" in capsys.readouterr().out
    finally:
        npu.run(patch, False)


def test_torch_npus_own_collectives_are_metered(npu):
    def fn(has_send):
        rank, backend = dist.get_rank(), dist.group.WORLD._get_backend(torch.device("npu"))
        whole, mine = torch.ones(4, 5, device="npu"), torch.ones([1, 3][rank], 5, device="npu")
        with spkit.Meter() as meter:
            backend.all_gather_into_tensor_uneven(whole, mine, [1, 3]).wait()
            backend.reduce_scatter_tensor_uneven(mine, whole, [1, 3], dist.distributed_c10d.ReduceScatterOptions())
            dist.gather(whole, [whole.clone(), whole.clone()] if rank == 0 else None)
            if has_send:
                dist.batch_isend_irecv(
                    [dist.P2POp(dist.isend, whole, 1 - rank), dist.P2POp(dist.irecv, whole.clone(), 1 - rank)]
                )
        refused(lambda: torch.ops.npu.npu_attention_to_ffn(mine, "group", 2), "cannot count", UnknownCollective)
        assert meter.complete
        return [(call.kind, call.bytes_sent) for call in meter.calls if call.dtype == "float32"]

    sends = [("send", 80), ("recv", 0)] if npu.chip == "a2" else []
    assert npu.run(fn, npu.chip == "a2") == [
        [("all_gather", 20), ("reduce_scatter", 60), ("all_gather", 80), *sends],
        [("all_gather", 60), ("reduce_scatter", 20), ("all_gather", 80), *sends],
    ]


def test_backward_on_the_devices_thread_is_metered_and_placed(npu):
    def fn():
        with spkit.Meter() as meter:
            spkit.all_gather(torch.ones(2, device="npu", requires_grad=True), 4).sum().backward()
        return [(call.phase, call.file, call.bytes_sent) for call in meter.calls]

    assert npu.run(fn)[0] == [("forward", __file__, 8), ("backward", __file__, 8)]


@pytest.mark.parametrize("route", ["gather", "lean"])
def test_the_shims(npu, route):
    def fn():
        rank = dist.get_rank()
        ids, large, least = (torch.full((64,), n, device="npu") for n in (rank + 5, 2**53 + rank, -rank))
        with spkit.ascend.shims(route), spkit.Meter() as meter:
            dist.broadcast(ids, 1)
            dist.all_reduce(large)
            dist.all_reduce(least, dist.ReduceOp.MIN)
        return [x[-1].item() for x in (ids, large, least)], meter.calls[0].kind == "broadcast"

    assert npu.run(fn) == [([6, 2**54 + 1, -1], npu.chip == "a2")] * 2


@pytest.mark.parametrize(("fn", "phase"), [("attention", "prefill"), ("decode_attention", "decode")])
def test_check(npu, few_cases, fn, phase):
    verdict = spkit.check(getattr(spkit, fn), npu, dtype="float16", phase=phase)
    assert verdict.ok and set(verdict.table.status) == {"ok"}, verdict


@pytest.mark.parametrize(
    "settings", [{"causal": True}, {"causal": True, "cu_seqlens": [0, 2, 9, 13], "order": "balanced"}, {"window": 3}]
)
def test_every_plan_is_right_and_sends_what_was_predicted(npu, settings):
    problem = spkit.Problem.of(spkit.Geometry(6, 2, 8, 8), 13, 2, dtype="float16", chip=npu.chip, **settings)
    plans = every_strategy(problem)
    assert {"ring", "inner"} <= {plan["strategy"] for plan in plans} and any(
        plan.get("key_ranks") == 2 for plan in plans
    )
    npu.run(lambda: [verify(dist.get_rank(), None, AttentionCase(problem), plan) for plan in plans])


def test_a_slow_start_is_not_on_checks_deadline(npu, monkeypatch):
    monkeypatch.setattr(sys.modules[spkit.check.__module__], "prefill_cases", lambda *args: prefill_cases(*args)[:1])

    def prepare_slowly():
        def once(members, native=devices.subgroup):
            devices.subgroup = native
            time.sleep(2)
            return native(members)

        devices.subgroup = once

    npu.run(prepare_slowly)
    assert spkit.check(spkit.attention, npu, timeout=1).ok


def test_check_module(npu, few_cases):
    def gathering(module, layout, group):
        module[1].register_forward_pre_hook(lambda _, args: spkit.all_gather(args[0], 5, group=group, dim=1))
        module[1].register_forward_hook(lambda _, args, out: layout.shard(out, dist.get_rank(group), dim=1))
        return module

    module = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(dim=1))  # which mixes the tokens
    for parallelize, first_divergence in ((gathering, None), (lambda module, layout, group: module, "1")):
        verdict = spkit.check_module(module, parallelize, lambda seq_len: torch.randn(2, seq_len, 4), npu)
        assert (verdict.ok, verdict.first_divergence) == (parallelize is gathering, first_divergence), verdict


def test_a_module_that_is_sent_from_a_device_still_trains(npu):
    def on_the_device():
        module = torch.nn.Linear(4, 4, device="npu")
        module.bias.requires_grad_(False)
        module.weight.is_shared_by_ranks = True
        module.gain = torch.ones(4, device="npu", requires_grad=True)
        return module, module.gain * 2

    module, result = npu.run(on_the_device)[0]
    assert [(type(x), x.device.type) for x in module.parameters()] == [(torch.nn.Parameter, "cpu")] * 2
    assert [x.requires_grad for x in (module.weight, module.bias, module.gain, result)] == [True, False, True, False]
    assert module.weight.is_shared_by_ranks


def test_judge_works_on_its_inputs_device_outside_a_process_group(npu):
    def fn():
        module, x = torch.nn.Linear(4, 4, device="npu"), torch.randn(8, 4, device="npu")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("spkit.oracle.judge.current_device", lambda: torch.device("cpu"))
            judge = spkit.judge(module, x)
        return judge(module(x), None).ok, judge(1.1 * module(x), None).ok

    assert npu.run(fn) == [(True, False)] * 2


def test_another_default_device_is_refused(npu, only_on):
    only_on("a2")

    def parallelize(module, layout, group):
        torch.set_default_device("npu")
        return module

    with pytest.raises(ValueError, match="default device on the ranks is npu"):
        spkit.check_module(torch.nn.Linear(4, 4), parallelize, lambda n: torch.randn(2, n, 4), npu, seq_lens=4)


def test_a_rank_that_spins_for_one_that_has_returned_gets_no_more_time(npu, only_on):
    only_on("a2")

    def wait_as_a_host_does():
        if dist.get_rank() == 0:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            while not work.is_completed():
                pass

    with npu.deadline(1, extensions=9), pytest.raises(spkit.RankError, match=r"Rank 1 returned, .* stuck for 1 s"):
        npu.run(wait_as_a_host_does)


def test_a_late_error_of_the_device_belongs_to_the_phase_that_queued_it(npu, only_on):
    only_on("a2")

    def ending_the_queue(module, layout, group):
        module.register_forward_hook(lambda *_: setattr(torch.npu, "queue_has_ended", dist.get_rank() == 1))
        return module

    verdict = spkit.check_module(
        torch.nn.Linear(4, 4), ending_the_queue, lambda n: torch.randn(2, n, 4), npu, seq_lens=4
    )
    assert [(each.status, each.rank, each.site.phase) for each in verdict.failures] == [("crashed", 1, "forward")]
    assert npu.run(count) == [2, 2]


def test_a_transformers_model_trains(npu, only_on):
    only_on("a2")
    from test_hf import _training_step, tiny

    if npu.chip == "310p":  # whose fp16 products need a tolerance that is measured on it
        ids = torch.arange(26).view(2, 13)
        batch = {"input_ids": ids, "labels": ids}
        verdict = spkit.hf.check(tiny("llama", num_hidden_layers=1), batch, npu, strategy="auto", order="zigzag")
        assert verdict.ok and list(verdict.cases.status) == ["ok"], verdict
    else:
        npu.run(lambda: _training_step(dist.get_rank(), None, "llama", {"num_hidden_layers": 1}, "auto", "zigzag"))


@pytest.mark.parametrize("path", shipped(), ids=lambda path: path.stem)
def test_each_notebook(npu, only_on, path, run_cells, tmp_path):
    only_on("310p" if path.stem[:2] in ("01", "02", "03", "08", "10") else "a2")
    tiny = {"seq_lens": [5], "world_size": 2, "planned_world_sizes": [2], "traced_world_sizes": [2], "repeats": 1}
    tiny |= {"planned_seq_len": 64, "planned_seq_lens": 64, "packs": 2, "dtype": "fp32", "device": "npu"}
    if path.stem != "10_planner":
        (config := tmp_path / "config.json").write_text(json.dumps(TINY_MODEL))
        tiny["model"] = str(config)
    if path.stem == "05_real_model":
        tiny |= tiny_checkpoint(tmp_path) | {"grad_seq_lens": [5], "strategies": ["auto"], "encoder": None}

    table = run_cells(path, npu, tiny)
    ran = table[(table.device == "npu") & (table.status == "ok") & table.source.isin(["measured", "emulated"])]
    assert len(ran) and ran.bytes_wire.isna().all()


def tiny_checkpoint(folder):
    import tokenizers
    import transformers
    from test_hf import tiny

    (text := folder / "text.txt").write_text("one two " * 8)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "one": 1, "two": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tiny("llama", num_hidden_layers=1).save_pretrained(folder / "model")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder / "model")
    return {"model": str(folder / "model"), "text_file": text}


def test_two_sets_of_ranks_share_an_a2s_cards(npu):
    if npu.chip == "a2":
        before = npu.run(os.getpid)
        with installed(npu.chip, npu.cards), spkit.Ranks(1, "npu") as other:
            assert other.run(count) == [1] and npu.run(count) == [2, 2] and npu.run(os.getpid) == before
    else:
        assert npu.run(os.getenv, "HCCL_NPU_SOCKET_PORT_RANGE") == [None] * 2  # which it does not have


def test_an_interrupt_and_a_killed_rank(npu, only_on, tmp_path):
    only_on("310p")
    npu.run(count)
    with interrupted_once(marker := tmp_path / "waiting"):
        npu.run(lambda: count() if dist.get_rank() else marker.touch() or time.sleep(9999))
    assert npu.run(count) == [2, 2]
    with pytest.raises(spkit.RankError, match="Rank 1 was killed by SIGKILL"):
        npu.run(lambda: os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() else count())


def test_an_unknown_chip_and_cards_that_serve_one_process(tmp_path, monkeypatch, capsys):
    def end_the_queue():
        torch.npu.queue_has_ended = True
        count()

    with installed("950", tmp_path), pytest.warns(UserWarning, match="Ascend950PR is a chip unknown.*spkit doctor"):
        first = spkit.Ranks(1, "npu")
    with first:
        monkeypatch.setattr("spkit.cli.doctor.Ranks", lambda *args, **kwargs: nullcontext(first))
        assert main(["doctor", "--world-size", "1", "--only", "probes", "--save", str(tmp_path / "mine.json")]) == 0
        mine = find_chip(tmp_path / "mine.json")
        assert "Chip: unknown" in capsys.readouterr().out and mine.name == first.chip
        assert "send" not in {collective for collective, _, _ in mine.worked | mine.failed}
        assert "The unknown chip failed" in mine.refusal("all_reduce", "int16", 1, "product")

        with installed("310p", tmp_path), spkit.Ranks(1, "npu") as second:
            assert second.run(count) == [1] and not first._pool.is_ready() and not first.closed  # it has given way
            with pytest.raises(spkit.RankError, match="queue has ended"):
                second.run(end_the_queue)
            assert not second._pool.is_ready()  # in step, but the round trip failed


def test_packages_that_cann_lacks_are_named(monkeypatch):
    def set_device(index):
        raise RuntimeError("AclSetCompileopt, error code is 500001")

    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=SimpleNamespace(set_device=set_device)))
    monkeypatch.setattr(devices, "find_spec", lambda name: name not in ("absl", "decorator"))
    with pytest.raises(ValueError, match=r"`pip install decorator absl-py`(?s:.*)500001"):
        devices._bind_npu(0)
