"""The whole-model planner: known values, its command, and a real stack that holds it against the meter."""

import json
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import asdict

import numpy as np
import pytest

import spkit
from spkit.cli import main
from spkit.doctor.findings import Curve, Timings
from spkit.layout.chips import CHIPS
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
    all_reduces, keys = 129 * 2 * 7 / 8 * 2**17 * 5120 * 2 / 200e6, 64 * 2**17 * 256 * 2 / 20e6
    assert table.estimated_communication_ms[8] == pytest.approx(all_reduces + keys, rel=1e-3)
    fitting = table[table.fits]
    assert table.pick.tolist().count(True) == 1
    assert table.pick.idxmax() == (fitting.estimated_compute_ms + fitting.estimated_communication_ms).idxmin()


def test_a_ring_is_the_last_resort():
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
        assert all(words in shown for words in ("1.582 GiB", "18.75 GiB", "3.4 times", "expert dispatch"))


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


def test_the_map_of_cheapest_plans_knows_windows_and_the_latent(new_run):
    run = new_run(causal=True, order="zigzag", dtype="bf16")
    points = run.points(seq_lens="128k", world_size=16, model="gemma-3-1b,deepseek-v3")
    (axes,) = spkit.plots.cheapest(run.record(spkit.studies.strategies.every_kind(points))).axes
    cells = {label.get_text(): text.get_text() for label, text in zip(axes.get_yticklabels(), axes.texts)}
    assert list(cells) == ["gemma-3-1b, window 512", "gemma-3-1b", "deepseek-v3", "deepseek-v3, latent"]
    assert cells["deepseek-v3, latent"] == f"gather_kv\n{1.582 / 18.75:.3f}"
