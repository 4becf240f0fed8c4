"""Files for systemd, Prometheus and Grafana."""
