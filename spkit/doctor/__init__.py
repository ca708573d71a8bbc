"""What the cards can really do: a probe of each collective, timings, and the file that keeps both."""
