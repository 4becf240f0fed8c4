"""The process that starts, limits and reaps tasks, and outlives the agent."""
