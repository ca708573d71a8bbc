"""Tracing a script that already exists: each rank records its collectives, and the records are read together."""
