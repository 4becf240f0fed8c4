# Scrapes a whole covey cluster. Copy the scrape job and the rule file into your own configuration.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: covey
    # Any node lists them all. Name two or three, so that the list stays fresh while one is down.
    http_sd_configs:
      - url: http://localhost:7702/targets
        refresh_interval: 30s
