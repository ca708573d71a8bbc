"""Reading the text files that people bring."""

import re
from pathlib import Path

from charset_normalizer import from_bytes

_ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb2312"]  # what editors and spreadsheets save


def read_text(path: Path) -> str:
    """With plain line ends."""
    text = from_bytes(path.read_bytes(), cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False).best()
    if text is None:
        raise ValueError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", str(text))
