"""One rank-to-rank matrix, as `spkit trace` draws it."""

from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import LinearLocator, MaxNLocator

from spkit.layout.display import bytes_text
from spkit.plots.grids import BLANK
from spkit.plots.style import SKY, canvas, styled

_MOST_LABELLED = 8  # ranks. Above that a colour bar takes the place of the numbers.


@styled
def rank_to_rank(traffic: Sequence[Sequence[int]], title: str, unknown: Collection[int] = ()) -> Figure:
    """`traffic` is bytes [from][to]. The rows of the `unknown` ranks stay blank, as the diagonal does."""
    ranks = len(traffic)
    blank = np.eye(ranks, dtype=bool)
    blank[list(unknown)] = True
    sent = np.ma.masked_array(traffic, blank)
    figure, (axes,) = canvas(title, 1, (7.5, 5))
    shades = LinearSegmentedColormap.from_list("", ["white", SKY]).with_extremes(bad=BLANK)
    image = axes.imshow(sent, shades, vmin=0, vmax=max(np.max(traffic), 1), aspect="auto")
    if ranks > _MOST_LABELLED:
        figure.colorbar(image, ticks=LinearLocator(5), format=lambda count, _: bytes_text(count), label="sent")
    else:
        for sender, receiver in np.argwhere(~blank):
            axes.text(receiver, sender, bytes_text(sent[sender, receiver]), ha="center", va="center", fontsize="small")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel="to rank", ylabel="from rank")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return figure
