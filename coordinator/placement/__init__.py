"""Which job runs next, on which host and cores."""
