"""What this host has, and how it is doing."""
