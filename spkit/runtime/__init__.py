"""Warm ranks, and ways of watching what they send."""
