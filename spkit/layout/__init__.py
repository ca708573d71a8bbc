"""Integers and tables: who holds what, who computes what, and what that costs. Nothing here communicates."""
