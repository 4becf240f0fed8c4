"""`covey web`: see docs/web.md."""
