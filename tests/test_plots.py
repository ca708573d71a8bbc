from functools import partial
from itertools import combinations
from pathlib import Path

import matplotlib as mpl
import pandas as pd
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import spkit
from spkit import plots
from spkit.cli.report import Section, render

TABLE = spkit.load_results(Path(__file__).parent / "data" / "format_1")
FROM_A_TABLE = [
    getattr(plots, name)
    for name in ("error", "volume", "time", "traffic", "sawtooth", "experts", "quality", "cheapest", "overview")
]


def texts(figure):
    figure.draw_without_rendering()
    return [text.get_text().strip() for text in figure.findobj(lambda artist: hasattr(artist, "get_text"))]


@pytest.mark.parametrize("plot", FROM_A_TABLE)
def test_a_table_with_nothing_to_show_says_so(plot):
    assert "The table has no values for this figure." in texts(plot(TABLE[:0]))


def test_exact_zeros_and_infinities_have_a_place():
    table = TABLE.copy()
    table.loc[0, "max_abs_error"], table.loc[1, "max_abs_error"] = 0, float("inf")
    assert {"0", "not finite", "tolerance"} <= set(texts(plots.error(table)))


def test_lines_are_predictions_and_markers_are_counts():
    table = TABLE[TABLE.method == "ulysses"].assign(bytes_predicted=[1, 2], bytes_metered=[3, 4], bytes_wire=[5, 6])
    drawn = {line.get_marker(): list(line.get_ydata()) for line in plots.volume(table).axes[0].lines}
    assert drawn == {"None": [1, 2], "o": [3, 4], "+": [5, 6]}


def test_two_runs_share_a_figure_and_users_text_stays_text():
    table = TABLE.loc[[*TABLE.index] * 2].assign(run=["a"] * len(TABLE) + ["b"] * len(TABLE), model=r"$\oops$")
    shown = texts(plots.volume(table.replace({"method": {"inner": "_x$^$"}})))
    assert {"ulysses", r"_x\$^\$", "a", "b"} <= set(shown)


def curves(figure, panel=0):
    return {line.get_label(): line for line in figure.axes[panel].lines if not line.get_label().startswith("_")}


REAL = TABLE[~TABLE.control]


def test_bytes_for_each_token_and_against_a_baseline():
    ulysses, inner = (REAL[REAL.method == name] for name in ("ulysses", "inner"))
    per_token, ratio = (
        curves(plots.volume(REAL, **view))["inner"] for view in ({"per_token": True}, {"baseline": "ulysses"})
    )
    assert list(per_token.get_ydata()) == list(inner.bytes_predicted / inner.seq_len)
    assert list(ratio.get_ydata()) == list(inner.bytes_predicted / ulysses.bytes_predicted.to_numpy())


def test_a_users_methods_share_the_panel_each_in_its_own_colour_and_wrong_points_are_marked():
    mine = [
        REAL[:1].assign(method=f"v{n}: ring", order="zigzag", bytes_predicted=pd.NA, status="wrong") for n in range(16)
    ]
    figure = plots.volume(pd.concat([REAL, *mine]))
    assert len(figure.axes) == 1 and len({line.get_color() for line in curves(figure).values()}) == 18
    assert {"v3: ring (zigzag)", "wrong"} <= set(texts(figure))


def test_equal_predictions_are_one_curve():
    ulysses = REAL[REAL.method == "ulysses"]
    assert list(curves(plots.volume(pd.concat([ulysses, ulysses.assign(method="auto")])))) == ["ulysses = auto"]


def test_panels_follow_from_the_axes_and_share_their_scale():
    table = pd.concat([REAL.assign(axes="block", block=n, score=REAL.seq_len * n) for n in (64, 128)])
    left, right = plots.lines(table, "seq_len", "score").axes
    assert "block = 128" in right.get_title("left") and left.get_ylim() == right.get_ylim()
    figure = plots.lines(table, "block", "score", colour_by="seq_len", yscale="log", size=(3, 2.5))
    assert "S = 5 (inner)" in curves(figure) and figure.axes[0].get_yscale() == "log" and figure.get_figwidth() == 3
    with pytest.raises(ValueError, match="Did you mean 'score'"):
        plots.lines(table, "block", "scor")
    with pytest.raises(ValueError, match="has 2 panels"):
        plots.lines(table, "seq_len", "score", ax=Figure().add_subplot())


def test_columns_that_the_user_splits_by_are_named_and_keep_their_own_baseline():
    table = pd.concat([REAL.assign(trial=1), REAL.assign(trial=2, time_ms=5 * REAL.time_ms)])
    figure = plots.lines(table, "seq_len", ["time_ms", "bytes_wire"], baseline="ulysses", split_by="trial")
    assert all(list(curves(figure, panel)["ulysses"].get_ydata()) == [1, 1] for panel in range(4))
    assert "trial = 2" in figure.axes[3].get_title("left")
    means = table.groupby(["method", "seq_len"], as_index=False).time_ms.mean()
    assert list(curves(plots.lines(means, "seq_len", "time_ms"))) == ["inner", "ulysses"]


def test_the_users_axes_and_rcparams_are_obeyed():
    settings = {"font.size": 20, "font.family": "serif", "axes.prop_cycle": mpl.cycler(color=["red", "blue"])}
    with mpl.rc_context(settings):
        axes = Figure().add_subplot()
        figure = plots.time(REAL, ax=axes)
    assert figure is axes.figure and [line.get_color() for line in curves(figure).values()] == ["#ff0000", "#0000ff"]
    label = axes.get_legend().get_texts()[0]
    assert (label.get_fontsize(), label.get_fontfamily()[0]) == (20, "serif")


@pytest.mark.skipif(not plots.style._chinese_font(), reason="no installed font has Chinese")
@pytest.mark.filterwarnings("error")
def test_chinese_text_finds_its_font():
    assert "我的方法" in texts(plots.volume(REAL.replace({"method": {"inner": "我的方法"}}), title="通信量"))


def planned(rows, seq_len, world_size=4):
    unmeasured = dict.fromkeys(["max_abs_error", "grad_error", "time_ms", "bytes_wire", "bytes_metered"], None)
    sent = rows.bytes_predicted * seq_len * world_size
    return rows.assign(
        seq_len=seq_len, world_size=world_size, source="predicted", device="", bytes_predicted=sent, **unmeasured
    )


LAST = REAL[REAL.seq_len == REAL.seq_len.max()]
JOINED = pd.concat([TABLE, planned(LAST, 2**20), planned(LAST, 8, 16), planned(LAST, 2**20, 16)])


def legend_of(figure):
    (box,) = figure.legends or [axes.get_legend() for axes in figure.axes if axes.get_legend()]
    return {text.get_text().strip(): handle for text, handle in zip(box.get_texts(), box.legend_handles)}


def overlapping_ticks(figure):
    figure.draw_without_rendering()
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        boxes = [label.get_window_extent() for label in axis.get_ticklabels() if label.get_text()]
        yield from (axis for a, b in combinations(boxes, 2) if a.overlaps(b))


@pytest.mark.parametrize("size", [(3.4, 5), (7, 5)])
def test_the_overview_says_where_measurement_stops(size):
    figure = plots.overview(JOINED, size=size)
    above, below = figure.axes
    assert above.get_xlim() == below.get_xlim() and "of one layer" in below.get_ylabel()
    assert f"not measured\nabove S = {LAST.seq_len.max()}" in texts(figure) and "1M" in texts(figure)
    assert {"ulysses", "inner", "P = 4", "P = 16 (predicted)", "metered", "tolerance"} <= set(legend_of(figure))
    assert not list(overlapping_ticks(figure))


def test_the_overview_names_a_method_that_failed():
    dead = LAST[:1].assign(seq_len=64, status="failed", max_abs_error=None, grad_error=None, bytes_metered=None)
    figure = plots.overview(pd.concat([TABLE, dead]))
    assert "ulysses failed, first at S = 64" in figure.axes[0].get_title("left")
    assert f"not measured\nabove S = {LAST.seq_len.max()}" in texts(figure)


def test_without_lines_a_methods_curves_have_markers_of_their_own():
    entries = legend_of(plots.lines(JOINED, "seq_len", "bytes_predicted", split_by=[], joined=False))
    assert entries["P = 4"].get_marker() != entries["P = 16 (predicted)"].get_marker()


def test_the_overview_can_add_the_bytes_of_backward():
    rows = REAL[REAL.method == "ulysses"].assign(bytes_backward_predicted=[10, 20], bytes_backward=[30, 40])
    below = plots.overview(rows, backward=True).axes[1]
    assert [list(line.get_ydata() - rows.bytes_metered) for line in below.lines] == [[10, 20], [30, 40]]
    assert "forward and backward" in below.get_ylabel()


@pytest.mark.parametrize("view", [{}, {"split_by": []}, {"colour_by": "world_size"}, {"split_by": "method"}])
def test_predicted_stays_on_a_figure_however_it_is_split(view):
    for plot in (plots.volume, partial(plots.lines, x="seq_len", y="work_imbalance")):
        titles = [axes.get_title("left") for axes in plot(JOINED[~JOINED.control], title="", **view).axes]
        assert all("predicted" in title for title in titles)
        assert all("CPU ranks where measured" in title for title in titles if "CPU" in title)
    assert plots.lines(REAL, "seq_len", "work_imbalance").axes[0].get_ylabel() == "work_imbalance (predicted)"


@pytest.mark.parametrize("layout", [None, "constrained"])
@pytest.mark.parametrize("own_title", ["", "(a) mine"])
def test_on_the_users_axes_titles_are_kept_and_nothing_is_covered(layout, own_title):
    axes = Figure((3.4, 4), layout=layout).add_subplot(title=own_title)
    figure = plots.volume(JOINED, title="Bytes", split_by=[], ax=axes)
    assert not list(overlapping_ticks(figure)) and axes.get_title() == own_title
    (ours,) = (text for text in figure.findobj(Text) if text.get_text().startswith("Bytes\n"))
    assert not (own_title and ours.get_window_extent().overlaps(axes.title.get_window_extent()))
    assert axes.get_legend().get_window_extent().y1 <= axes.xaxis.label.get_window_extent().y0


def test_a_legend_has_one_entry_a_method_drawn_as_that_method_is():
    mine = REAL[REAL.method == "inner"].assign(method="mine", bytes_predicted=pd.NA)
    auto = JOINED[JOINED.method == "ulysses"].assign(method="auto")
    auto["bytes_predicted"] *= (auto.world_size == 16) + 1  # so it is Ulysses in one panel only
    figure = plots.volume(pd.concat([JOINED, mine, auto]))
    entries = legend_of(figure)
    assert list(entries)[:4] == ["ulysses", "inner", "mine", "auto"]
    assert (entries["mine"].get_linestyle(), entries["mine"].get_marker()) == ("None", "o")
    assert {curves(figure, panel)["inner"].get_linewidth() for panel in (0, 1)} == {entries["inner"].get_linewidth()}
    title = figure.axes[0].get_title("left")
    assert "ulysses = auto" in title and "inner = mine" in title and "auto" not in figure.axes[1].get_title("left")


def test_a_curve_that_nearly_hides_another_is_named_with_it():
    inner = REAL[REAL.method == "inner"].assign(time_ms=[1.0, 1000.0])
    table = pd.concat([inner, inner.assign(method="mine", time_ms=inner.time_ms * 1.001)])
    assert "inner ≈ mine" in plots.time(table).axes[0].get_title("left")


def test_a_method_keeps_its_colour_when_its_cell_is_run_again(new_run):
    def colours_after(*names):
        run.sweep([spkit.Method(name, lambda *_: spkit.Trial(int, lambda *_: spkit.Errors(0, 0))) for name in names])
        figures = map(plots.time, (run.table, spkit.load_results(run.folder)))
        live, loaded = ({name: line.get_color() for name, line in curves(figure).items()} for figure in figures)
        assert live == loaded
        return live

    run = new_run(seq_lens=3)
    first = colours_after("a", "b")
    assert first.items() < colours_after("ulysses", "c").items() == colours_after("a").items()


def test_users_text_stays_text_in_the_page(tmp_path):
    evil = "<script>alert(1)</script>"
    run = {
        "verdict": {"ok": True, "lines": [evil]},
        "figures": {evil: '"' + evil},
        "settings": {evil: [evil]},
        "versions": {},
        "hardware": [{"device": evil, "device_name": evil, "ranks": 1}],
        "notebook": "study",
    }
    page = render([Section(evil, evil, 1.0, [run])], tmp_path)
    assert evil not in page and page.count("<script>") == 1 and page.count("&lt;script&gt;") == 11


def test_sliders_redraw_the_prediction():
    for sliders in (plots.attention_sliders, plots.padding_sliders):
        *_, length, ranks, table = sliders(spkit.Problem.of("gpt2", 1, 1).geometry).children
        assert "MiB" in table.value
        for typed, shown in (("4k", "S = 4,096"), ("1e3", "S = 1,000"), ("4x", "not a whole"), ("32768", "S = 32,768")):
            before, length.value = table.value.partition("</p>")[2], typed
            assert shown in table.value and table.value.partition("</p>")[2] != before
        ranks.value = 1
        assert ">0 B<" in table.value
