"""Released notebooks import from here what is now in `spkit.text.display`."""

from spkit.text.display import bytes_text

__all__ = ["bytes_text"]
