"""Grid Engine's commands, as fronts on the Python API: see docs/grid-engine.md."""
