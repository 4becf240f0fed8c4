"""The cluster: its ledger, its jobs and where they run."""
