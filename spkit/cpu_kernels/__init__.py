"""Substitutes on the CPU for kernels that only accelerators have, so that code which calls them can be checked."""
