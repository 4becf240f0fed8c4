"""A replicated, durable log with one writer at a time."""
