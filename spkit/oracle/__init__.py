"""Inputs, their right answers and tolerances, and the harness that runs code under test against them."""
