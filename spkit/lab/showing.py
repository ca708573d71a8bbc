"""How a run's figures and its failure appear in Jupyter."""

from html import escape

from IPython import get_ipython
from IPython.display import HTML, Image, display

from spkit.lab.verdict import Verdict


class Captioned(Image):
    """Its `alt` text stands under it too."""

    def _ipython_display_(self) -> None:
        display(Image(self.data, width=self.width, alt=self.alt))
        display(HTML(f"<p class='tex2jax_ignore'><i>{escape(self.alt or '')}</i></p>"))


def failure(verdict: Verdict, last_words: str) -> AssertionError:
    """To be raised. In a notebook the verdict is shown now, and the traceback, which says nothing more, is one line."""
    error = AssertionError(f"{verdict}\n{last_words}")
    if get_ipython():
        display(verdict)
        vars(error)["_render_traceback_"] = lambda: [f"AssertionError: {verdict.conclusion} {last_words}"]
    return error
