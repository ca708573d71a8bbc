"""Implementations that spkit's verdicts must tell apart: right ones that round differently, and wrong ones."""
