"""Verdicts on what users bring: their attention function, their sharded module, and their cards."""
