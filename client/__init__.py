"""covey's Python API."""
