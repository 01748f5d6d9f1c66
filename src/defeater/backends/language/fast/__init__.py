"""The fast path. `split` says what is computed once, and the rest serves it."""
