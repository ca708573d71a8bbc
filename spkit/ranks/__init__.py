"""Warm ranks: starting them, talking to them, and finding the one at fault."""
