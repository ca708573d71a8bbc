from pathlib import Path

import pytest

import spkit
from spkit import plots
from spkit.cli.page import Section, render

TABLE = spkit.load_results(Path(__file__).parent / "data" / "format_1")
FROM_A_TABLE = [
    getattr(plots, name)
    for name in ("error", "volume", "time", "traffic", "sawtooth", "experts", "quality", "cheapest")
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
    assert {"ulysses (a)", "ulysses (b)", r"_x\$^\$ (a)"} <= set(shown)


def test_users_text_stays_text_in_the_page(tmp_path):
    evil = "<script>alert(1)</script>"
    run = {
        "verdict": {"ok": True, "lines": [evil]},
        "figures": {evil: '"' + evil},
        "settings": {evil: [evil]},
        "versions": {},
    }
    page = render([Section(evil, evil, 1.0, [run])], tmp_path)
    assert "<script>" not in page and page.count("&lt;script&gt;") == 9


def test_sliders_redraw_the_prediction():
    for sliders in (plots.attention_sliders, plots.padding_sliders):
        *_, ranks, table = sliders(spkit.Problem.of("gpt2", 1, 1).geometry).children
        assert "MiB" in table.value
        ranks.value = 1
        assert ">0 B<" in table.value
