"""The job table and its history."""
