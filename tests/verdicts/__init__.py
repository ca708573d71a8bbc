"""No false "ok" and no false alarm: all that comes back is judged or named, and a place or a cause is true."""
