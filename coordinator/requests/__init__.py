"""The leader's answers to clients."""
