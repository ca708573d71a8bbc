"""Verdicts on what users bring: their attention function, their sharded module, their transformers model."""
