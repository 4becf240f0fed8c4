"""Decides which waiting job starts next, on which host and on which CPUs. docs/placement.md has the rules."""
