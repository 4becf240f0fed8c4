"""One host: the `coveyd` command."""
