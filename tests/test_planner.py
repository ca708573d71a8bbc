"""The whole-model planner: known values, its command, and a real stack that holds it against the meter."""

import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

import spkit
from spkit.cli import main
from spkit.doctor.findings import Curve, Timings
from spkit.layout.chips import CHIPS
from spkit.meter.dry_run import fake_rank
from spkit.meter.memory import TensorMemory
from spkit.models.config import Config
from spkit.models.layers import Layer, OtherMixer, Weights
from spkit.models.reading import read_model
from spkit.planner.answer import answer_table
from spkit.planner.cluster import Cluster
from spkit.planner.question import answers
from spkit.planner.step import Step, prefill_plans
from spkit.planner.work import Split, Workload
from spkit.studies import whole_model
from spkit.studies.whole_model import TINY

pytestmark = pytest.mark.quick
MIB, GIB = 2**20, 2**30
QUESTION = (
    "plan --model qwen3-32b --nodes 2x8 --link-gb-s 200,20 --tp auto --memory 64G --tflops 150 --seq-len 32k,256k"
)
TWO_SERVERS = Cluster(2, 2)
SPEEDS = {"link_gb_s": (200, 20), "tflops": 150}


def model_of(*sizes, **rest):
    names = (
        "num_hidden_layers hidden_size num_attention_heads num_key_value_heads head_dim intermediate_size vocab_size"
    )
    return read_model(Config.of(dict(zip(names.split(), sizes, strict=True), **rest), "a test"), "a test")


def latent_model(heads, **rest):
    """With DeepSeek-V3's latent, which Kimi-K2 shares."""
    latent = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
    return model_of(61, 7168, heads, heads, 192, 18432, 129280, **latent, **rest)


def run_step(step):
    trial = whole_model.trial(step)
    with ExitStack() as limits:
        if step.cluster.chip:
            limits.enter_context(spkit.ascend.emulate(step.cluster.chip))
            limits.enter_context(spkit.ascend.shims())
        with spkit.Meter() as meter:
            result = trial.forward()
    return trial.judge(result, None).faults, [meter.bytes_to.get(rank, 0) for rank in range(step.split.cards)]


@pytest.mark.parametrize(
    ("work", "cluster", "split"),
    [
        ({}, TWO_SERVERS, Split(2, 2, "zigzag")),
        ({"seq_len": 2}, TWO_SERVERS, Split(1, 4, "contiguous")),
        ({"cu_seqlens": (0, 2, 15, 19)}, TWO_SERVERS, Split(2, 2, "balanced")),
        ({}, Cluster(2, 2, link_gb_s={"within": 99, "between": 9}, tflops=1e-4), Split(2, 2, "zigzag")),
        ({"dtype": "float16"}, Cluster(1, 4, chip=CHIPS["310p"]), Split(2, 2, "zigzag")),
        ({"phase": "decode"}, TWO_SERVERS, Split(2, 2, shards_cache=True)),
        ({"phase": "decode"}, TWO_SERVERS, Split(1, 4, shards_cache=True)),
        ({"phase": "decode"}, TWO_SERVERS, Split(2, 2)),
        ({"phase": "decode"}, Cluster(1, 4, chip=CHIPS["310p"]), Split(2, 2, shards_cache=True)),
    ],
    ids=[
        "prefill", "empty ranks", "documents", "expanded latent", "310p",
        "decode", "decode on 4", "decode by request", "decode on a 310p",
    ],
)  # fmt: skip
def test_a_real_stack_is_right_and_sends_the_predicted_bytes_on_each_link(gloo, work, cluster, split):
    step = Step(Workload(TINY, **{"seq_len": 19, "batch": 3, "dtype": "float32"} | work), cluster, split)
    assert {kind.kind for kind in step.plans} == {"full", "windowed", "chunked", "latent"}
    assert any(plan.latent for plan in step.plans.values()) == (not cluster.tflops)
    faults, traffic = zip(*gloo.run(run_step, step))
    assert not any(faults)
    server = np.arange(4) // cluster.cards_per_server
    is_within = server[:, None] == server
    metered = np.stack([(traffic * is_within).sum(1), (traffic * ~is_within).sum(1)], 1)
    assert metered.tolist() == step.bytes_by_card.tolist() and metered.sum() == step.bytes_total


def test_traffic_between_servers_is_told_apart():
    (answer,) = answers("qwen3-32b", "128k", nodes="2x8", tp=1, order="zigzag", dtype="bf16")
    (plans,) = answer.pick.weighed_plans.values()
    between = {plan.name: plan.price.bytes_between for plan in plans}
    assert between["ulysses"] == 160 * MIB and between["hybrid 8"] == 32 * MIB and plans[0].name == "hybrid 8"


def test_without_speeds_a_few_bytes_between_servers_do_not_buy_many_within():
    table = spkit.plan("llama-3.1-8b", "64k", nodes="2x8", documents=[900, 50, 300])
    assert table[table.pick].tp.item() == 1


def test_memory_and_time_by_hand():
    table = spkit.plan("qwen3-32b", "256k", nodes=(2, 8), link_gb_s=(200, 20), memory="64G", tflops=150).set_index("tp")
    assert round(table.weights_bytes[1] / GIB) == 61 and table.fits.tolist() == [False, True, True, True, True]
    assert table.kv_cache_bytes.tolist() == [64 * 2**18 * 8 * 256 * 2 // ways for ways in (16, 16, 16, 16, 8)]
    layer = 5120 * (2 * 64 * 128 + 2 * 8 * 128 + 3 * 25600)
    flops = 64 * (2 * 2**18 * layer + 4 * 128 * 64 * 2**18 * 2**18 / 2)
    assert table.estimated_compute_ms[8] == pytest.approx(flops / 16 / 150e9, rel=1e-3)
    all_reduces = 129 * 2 * 7 / 8 * 2**17 * 5120 * 2 / 200e6  # the ring's keys travel while it computes
    assert table.estimated_communication_ms[8] == pytest.approx(all_reduces, rel=1e-3)
    within, between = 2 * 7 / 8 / 200e6, 2 * 1 / 2 / 8 / 20e6  # each card sums an eighth with the other server
    assert table.estimated_communication_ms[16] == pytest.approx(129 * 2**18 * 5120 * 2 * (within + between), rel=1e-3)
    fitting = table[table.fits]
    assert table.pick.tolist().count(True) == 1
    assert table.pick.idxmax() == (fitting.estimated_compute_ms + fitting.estimated_communication_ms).idxmin()


def test_in_a_mesh_a_small_group_has_only_its_own_links():
    def all_reduce_s(tp, **options):
        (answer,) = answers("qwen3-32b", 1024, nodes="1x8", tp=tp, link_gb_s=70, **options)
        return answer.cluster.seconds(answer.pick.exchanges[0][1])

    states = 256 * 5120 * 2
    assert all_reduce_s(2) == all_reduce_s(2, chip="a2", mesh=False) == pytest.approx(states / 70e9)
    assert all_reduce_s(2, chip="a2") == all_reduce_s(2, mesh=True) == pytest.approx(states / 10e9)
    assert all_reduce_s(8, chip="a2") == pytest.approx(all_reduce_s(8))


@pytest.mark.parametrize(("gb_s", "window"), [(100, None), (0.1, None), (100, 4000)])
def test_a_ring_hides_what_travels_during_its_first_step(gb_s, window):
    model = model_of(1, 4096, 32, 8, 128, 14336, 0, sliding_window=window)
    (answer,) = answers(model, "8k", nodes="1x2", tp=1, order="zigzag", link_gb_s=gb_s, tflops=10)
    (plans,) = answer.pick.weighed_plans.values()
    prices = {plan.name: plan.price for plan in plans}
    gather = prices["gather_kv"]
    if window:  # its work is not even over the steps, so it gets no credit
        assert "ring" not in prices
    else:
        assert plans[0].name == "ring"
        assert prices["ring"].communication_s == pytest.approx(max(gather.communication_s - gather.compute_s / 2, 0))


def test_without_speeds_a_ring_is_the_last_resort():
    work, cluster, split = Workload(spkit.load_model("gemma-3-1b"), 2**16), Cluster(1, 32), Split(1, 32, "zigzag")
    full = list(work.model.attentions)[1]
    roomy = prefill_plans(full, work, cluster, split, work.layout("zigzag", 32), GIB)
    least = min(plan.buffer_bytes for plan in roomy)
    tight = prefill_plans(full, work, cluster, split, work.layout("zigzag", 32), least - 1)
    assert "ring" not in {plan.options["strategy"] for plan in roomy} and tight[0].options["strategy"] == "ring"


def test_decode_with_the_cache_sharded_or_not():
    table = spkit.plan("deepseek-v3", "128k", nodes="1x8", phase="decode", tp="1,8", tflops=100, memory_gb_s=1000)
    table = table.set_index("layout")
    cache = 61 * 2**17 * 576 * 2
    assert table.kv_cache_bytes.tolist() == [cache, cache // 8, cache]
    assert table.bytes_within.iloc[1] - table.bytes_within.iloc[2] == 61 * 244_160
    assert table.estimated_compute_ms.iloc[2] > cache / 1e9 and table.estimated_communication_ms.isna().all()


def test_the_latent_and_what_is_not_priced_are_named(capsys):
    command = "plan --model deepseek-v3 --seq-len 128k --causal --order zigzag --dtype bf16"
    for more in ("--world-size 16", "--nodes 1x16 --tp 1", "--nodes 1x16 --tp 1 --tflops 150 --link-gb-s 200"):
        assert main(f"{command} {more}".split()) == 0
        shown = capsys.readouterr().out
        assert all(words in shown for words in ("1.582 GiB", "18.75 GiB", "3.4 times", "multi-token"))


def test_each_kind_of_layer_has_its_own_plan(capsys):
    (plans,) = spkit.plan("gemma-3-1b", "32k", nodes="1x4", tp=1).plans
    assert [plan["layers"] for plan in plans] == [22, 4]
    assert main("plan --model gemma-3-1b --world-size 4 --seq-len 32k --json".split()) == 0  # noqa: SIM905
    picks = [row for row in json.loads(capsys.readouterr().out) if row["pick"]]
    assert [row["window"] for row in picks] == [512, None] and picks[0]["bytes_total"] < picks[1]["bytes_total"] / 20


@pytest.mark.parametrize("ranks", ["--world-size 8", "--nodes 1x8 --tp 1 --order contiguous"])
def test_a_much_cheaper_order_is_pointed_out(capsys, ranks):
    assert main(f"plan --model qwen2.5-7b --seq-len 8k --causal --chip 310p {ranks}".split()) == 0
    shown = capsys.readouterr().out
    assert "zigzag" in shown and ("nodes" in ranks or "112 MiB, in place of 952 MiB" in shown)


def test_documents(tmp_path):
    (file := tmp_path / "lengths.csv").write_text("length\n9000\n300\n50\n1200\n")
    whole, packed = (
        spkit.plan("llama-3.1-8b", "64k", nodes="1x8", tp=1, tflops=100, documents=each) for each in (None, file)
    )
    assert packed.order[0] == "balanced" and packed.bytes_all_cards[0] < whole.bytes_all_cards[0] / 3
    assert packed.estimated_compute_ms[0] < whole.estimated_compute_ms[0]


def test_times_come_from_the_doctor_or_the_user_and_from_nowhere_else(tmp_path):
    bare = spkit.plan("gpt2", 1024, nodes="1x2", chip="a2")
    assert bare.filter(like="estimated").isna().all(axis=None) and "give link_gb_s and tflops" in bare.notes[0]
    curves = [Curve(name, "within", 2, (1, 10**9), (1e-9, 1.0)) for name in ("all_gather", "all_to_all", "all_reduce")]
    (file := tmp_path / "doctor.json").write_text(
        json.dumps({"timings": asdict(Timings("x", 1, 2, curves, {"float16": 3}))})
    )
    measured = spkit.plan("gpt2", 1024, nodes="1x2", timings=file).filter(like="estimated")
    assert np.allclose(measured, spkit.plan("gpt2", 1024, nodes="1x2", link_gb_s=1, tflops=3).filter(like="estimated"))
    file.write_text(json.dumps({"timings": asdict(Timings("x", 1, 2, curves, {"float16": 3}, {"float16": 1}))}))
    slower = spkit.plan("gpt2", 1024, nodes="1x2", timings=file).estimated_compute_ms - measured.estimated_compute_ms
    assert np.allclose(slower, 12 * 4 * 768 * (1024 * 1025 / 2) / 2 * (1 - 1 / 3) / 1e9)
    with pytest.raises(ValueError, match="timed nothing between servers"):
        spkit.plan("gpt2", 1024, nodes="2x2", timings=file)


def test_the_command_answers_without_torch_and_as_python_does():
    script = "import sys, spkit.cli; spkit.cli.main(sys.argv[1:]); assert not {'torch', 'pandas'} & set(sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", script, *QUESTION.split(), "--json"], check=True, capture_output=True
    )
    table = spkit.plan("qwen3-32b", [2**15, 2**18], nodes="2×8", link_gb_s="200, 20", memory="64 GiB", tflops=150)
    rows = [row | {"notes": " ".join(row["notes"])} for row in json.loads(printed.stdout)]
    assert rows == table.to_dict("records") and len(rows) == 10


@pytest.mark.parametrize(
    ("more", "status", "match"),
    [
        ("", 0, "Times are estimates"),
        ("--memory 4G", 1, "No layout fits"),
        ("--model qwen2.5-7b", 0, "28 query heads cannot be split 8 ways"),
        ("--memory 64", 2, "with its unit"),
        ("--reserve 61G", 1, "and has 3 GiB"),
        ("--reserve 4", 2, "such as 4G, 5% or 0"),
        ("--reserve 100%", 2, "such as 4G, 5% or 0"),
        ("--mesh", 0, "full mesh"),
        ("--nodes 16", 2, "such as 2x8"),
        ("--nodes 999x999", 2, "past the limit"),
        ("--tp 3", 2, "does not divide"),
        ("--link-gb-s 200", 2, "two figures"),
        ("--chip 310p", 2, "within one server"),
        ("--world-size 16", 2, "not both"),
        ("--window 128", 2, "for one layer"),
        ("--phase decode --order zigzag", 2, "for prefill"),
        ("--phase decode --model wan2.1-1.3b", 2, "needs a causal model"),
    ],
)
def test_the_commands_outcomes(capsys, more, status, match):
    assert main(f"{QUESTION} {more}".split()) == status
    assert match in "".join(capsys.readouterr())


def test_the_sliders_ask_the_planner_again():
    sliders = spkit.plots.planner_sliders("qwen3-32b", "8k,256k", nodes="1x2", memory="80G")
    *controls, table, figure = sliders.children
    by_label, before = {control.description: control for control in controls}, figure.value
    by_label["S"].value = 2**18
    assert "S = 262,144" in table.value and "No layout fits" in table.value and figure.value == before
    by_label["GiB a card"].value = 192
    assert "Pick: TP 1 × SP 2" in table.value and figure.value != before


def test_on_one_server_the_sliders_need_no_speed_between_servers():
    *controls, table, _ = spkit.plots.planner_sliders("gpt2", 512, nodes="1x2", link_gb_s=200, tflops=100).children
    (between,) = (control for control in controls if control.description == "GB/s between")
    assert between.value == 0 and between.disabled and "est. comm." in table.value and "P = 2" in table.value
    for sliders in (spkit.plots.attention_sliders, spkit.plots.padding_sliders):
        assert "S = 4,097, P = 4" in sliders(TINY.geometry).children[-1].value


def test_expert_dispatch_is_an_expectation_in_columns_of_its_own():
    (answer,) = answers("qwen3-30b-a3b", 4096, nodes="1x8", tp=8, link_gb_s=200)
    (row,), all_reduce = answer.rows(), 2 * 7 / 8 * 4096 * 2048 * 2
    assert row["bytes_within"] == pytest.approx(49 * all_reduce, rel=1e-3)
    assert row["expected_expert_bytes_within"] == 48 * 2 * (4096 / 8) * 8 * 7 / 8 * 2048 * 2 == 48 * all_reduce
    assert row["estimated_communication_ms"] == pytest.approx(97 * all_reduce / 200e6, rel=1e-3)
    assert spkit.plots.step_parts_data([answer.pick]).expected.sum() == 2
    decode = spkit.plan("deepseek-v3", "32k", nodes="2x8", tp=1, phase="decode", batch=16, **SPEEDS).iloc[0]
    assert decode.expected_expert_bytes_between == 58 * 2 * 8 * 8 / 16 * 7168 * 2
    assert (
        decode.estimated_communication_ms
        > decode.expected_expert_bytes_between / 20e6
        > 1e3 * decode.bytes_between / 20e6
    )


def test_without_an_all_to_all_every_row_goes_to_every_card():
    table = spkit.plan("qwen3-30b-a3b", 16, nodes="1x16", tp=1, chip="310p")
    assert table.expected_expert_bytes_within[0] == 48 * 2 * 15 * 2048 * 2


@pytest.mark.parametrize(
    ("model", "nodes", "accepted"),
    [
        ("phi-4", "1x8", []),
        ("gemma-3-1b", "1x4", []),
        ("qwen3-30b-a3b", "2x8", [4, 2]),
        ("deepseek-v3", "2x8", [16, 8, 4, 2]),
        (latent_model(128, index_topk=2048), "2x8", [16]),
    ],
    ids=["10 K/V heads", "a window", "4 K/V heads", "a latent", "a sparse latent"],
)
def test_what_vllm_would_refuse_is_marked_and_not_picked(model, nodes, accepted):
    table = spkit.plan(model, "128k", nodes=nodes, phase="decode", memory_gb_s=1000, **SPEEDS)
    sharded = table[table.runs & table.cache_sharded]
    assert len(sharded) and sharded.sp[sharded.vllm_refusal == ""].tolist() == accepted
    assert not any(table.vllm_refusal[table.pick])


def test_what_vllm_would_refuse_is_picked_where_nothing_else_fits():
    (answer,) = answers("phi-4", "128k", nodes="1x8", phase="decode", memory="16G")
    assert answer.pick.split.shards_cache and "vLLM would refuse it" in answer.conclusion
    assert any("← the pick; vLLM would refuse it" in line[-1] for line in answer_table(answer)[1])


def test_a_lead_within_the_estimates_error_is_a_tie():
    table = spkit.plan("qwen3-32b", "4k", nodes="2x8", memory="64G", **SPEEDS)
    assert table.tp[table.pick].item() == 2 and table.tp[table.tie].tolist() == [4] and "a tie" in table.reason[1]


@pytest.mark.parametrize(
    ("is_lower_bound", "memory", "fits"),
    [
        (True, "64G", [False, None]),
        (False, "64G", [None, None]),
        (True, "8G", [False, False]),
        (True, None, [None, None]),
    ],
)
def test_where_a_size_is_unsettled_fits_and_the_pick_are_withheld(capsys, monkeypatch, is_lower_bound, memory, fits):
    doubt = "Its cache may be larger. Measure it."
    model = replace(spkit.load_model("qwen3-32b"), unsettled=(doubt,), is_lower_bound=is_lower_bound)
    monkeypatch.setitem(spkit.models.MODELS, "qwen3-32b", model)
    command = f"plan --model qwen3-32b --nodes 1x2 --seq-len 4k --memory {memory}".split()
    assert main([*command, "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)
    assert [row["fits"] for row in rows] == [row["pick"] for row in rows] == fits
    assert [row["unsettled"] for row in rows] == [doubt if each is None else "" for each in fits]
    assert main(command) == 1
    shown = capsys.readouterr().out
    assert shown.count("  unknown") == fits.count(None) and (f"The pick is unknown. {doubt}" in shown) == (None in fits)
    table = spkit.plan(model, "4k", nodes="1x2", memory=memory)
    assert table.pick.isna().sum() == fits.count(None) and table[table.pick].empty


def test_a_named_quantization_is_no_reason_for_a_confident_no():
    def fits(memory, **options):
        model = replace(spkit.load_model("qwen3-32b"), quantization="W8A8")
        (answer,) = answers(model, "4k", nodes="1x1", memory=memory, **options)
        assert ("Give weight_bits" in answer.reason) == (answer.steps[0].fits is None)
        return answer.steps[0].fits

    assert [fits("80G"), fits("48G"), fits("48G", weight_bits=8), fits("4G")] == [True, None, True, False]


def test_quantization_leaves_the_embeddings_and_the_head_wide():
    def weights_gib(model):
        return spkit.plan(model, 16, nodes="1x1", weight_bits=4).weights_bytes[0] / GIB

    gpt_oss_20b = model_of(24, 2880, 64, 8, 64, 2880, 201088, num_local_experts=32, num_experts_per_tok=4)
    assert weights_gib(gpt_oss_20b) == pytest.approx(12.8, rel=0.01)
    assert 5.55 < weights_gib(model_of(36, 4096, 32, 8, 128, 12288, 151936)) < 5.8  # Qwen3-8B
    near_the_limit = spkit.plan(gpt_oss_20b, 16, nodes="1x1", weight_bits=4, memory="12G", reserve=0)
    assert near_the_limit.fits.isna().all() and "which matrices the checkpoint keeps wide" in near_the_limit.reason[0]


def test_memory_keeps_a_reserve():
    """On a real A2 of 64 GB, 31.21 GiB were free for this cache of 33.75."""
    question = {"nodes": "1x2", "tp": 2, "phase": "decode", "batch": 18, "memory": "64G"}
    fits = [spkit.plan("qwen3-30b-a3b", 40960, reserve=each, **question).fits[0] for each in (None, "4G", "1%", 0)]
    assert fits == [False, False, True, True]


def test_buffers_hold_the_kernels_scratch():
    (answer,) = answers("llama-3.1-8b", 2048, nodes="1x1", chip="310p")
    ((attention, plan),) = answer.pick.plans.items()
    with fake_rank(0, 1), spkit.ascend.emulate("310p"), TensorMemory() as memory:
        q, k, v = (torch.empty(1, 2048, *shape, dtype=torch.half, device="meta") for shape in attention.geometry.shapes)
        spkit.attention(q, k, v, seq_len=2048, causal=True)
    assert 2 * q.nbytes + k.nbytes + v.nbytes < memory.peak_bytes < plan.buffer_bytes


def test_many_short_documents_are_not_each_cut_for_every_rank():
    (answer,) = answers("qwen3-32b", "32k", nodes="2x8", documents=[150, 200, 250])
    assert "per_document" not in answer.work.orders(16) and "per_document" in answer.work.orders(2)


def test_what_is_past_a_limit_is_refused_before_any_plan_is_priced(capsys, monkeypatch):
    for seq_len, world_size in ((2**25, 2), (2**20, 32768)):
        with pytest.raises(ValueError, match="past the limit"):
            spkit.predict(spkit.Problem.of("gpt2", seq_len, world_size))
    monkeypatch.delattr("spkit.cli.plan.layer_questions")
    assert main(["plan", "--model", "gpt2", "--world-size", "1025", "--seq-len", "1M", "--dry-run"]) == 2
    assert "at most 1,024 ranks" in capsys.readouterr().err


def test_published_prefill_times():
    """Llama-3.1-405B in FP8 on H100s: Yang et al., arXiv 2411.01783. docs/evidence.md has the table."""
    model = model_of(126, 16384, 128, 8, 128, 53248, 128256)
    speeds = {"link_gb_s": (450, 50), "latency_us": (10, 30), "tflops": 540, "weight_bits": 8}
    published_s = {  # by TP, CP and length
        (8, 1, 128_000): 42.0, (8, 2, 128_000): 21.0, (8, 4, 128_000): 10.95, (8, 8, 128_000): 5.85,
        (8, 16, 128_000): 3.8, (8, 16, 1_000_000): 77, (16, 1, 128_000): 29.9, (32, 1, 128_000): 19.8,
    }  # fmt: skip
    missed = []
    for (tp, cp, length), seconds in published_s.items():
        (answer,) = answers(model, length, nodes=(tp * cp // 8, 8), tp=tp, **speeds)
        if answer.pick.price.total_s != pytest.approx(seconds, rel=0.15):
            missed.append((tp, cp, length))
    assert missed == [(8, 16, 128_000)]


def test_published_memory():
    """From vllm-ascend's pull request 11380, and from vLLM's recipe for Kimi-K2-Thinking."""
    qwen = spkit.plan("qwen3-30b-a3b", 557_696, nodes="1x2", tp=2, phase="decode")
    assert [qwen.weights_bytes[0] / GIB, qwen.kv_cache_bytes[0] / GIB] == pytest.approx([28.48, 25.53], rel=0.01)
    for tokens, split in ((715_072, Split(8, 1)), (5_721_088, Split(1, 8, shards_cache=True))):
        step = Step(Workload(latent_model(64), tokens, phase="decode"), Cluster(1, 8), split)
        assert step.cache_bytes / GIB == pytest.approx(46.8, rel=0.01)


def test_the_map_of_cheapest_plans_knows_windows_and_the_latent(new_run):
    run = new_run(causal=True, order="zigzag", dtype="bf16")
    points = run.points(seq_lens="128k", world_size=16, model="gemma-3-1b,deepseek-v3")
    (axes,) = spkit.plots.cheapest(run.record(spkit.studies.strategies.every_kind(points))).axes
    cells = {label.get_text(): text.get_text() for label, text in zip(axes.get_yticklabels(), axes.texts)}
    assert list(cells) == ["gemma-3-1b, window 512", "gemma-3-1b", "deepseek-v3", "deepseek-v3, latent"]
    assert cells["deepseek-v3, latent"] == f"gather_kv\n{1.582 / 18.75:.3f}"


def test_the_state_of_linear_attention_counts_for_each_request():
    plain = spkit.load_model("qwen2.5-7b")
    recurrent = Layer(OtherMixer("linear attention", Weights(1), state=2**19), None)

    def buffers(model):
        return answers(model, "1k", nodes="1x2", tp=2, phase="decode", batch=64)[0].steps[0].buffer_bytes

    assert buffers(replace(plain, layers=(*plain.layers, recurrent))) - buffers(plain) == 64 * 4 * 2**19 // 2
