"""The ledger in an etcd cluster."""
