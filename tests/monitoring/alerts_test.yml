# For `promtool test rules`. In each cluster one thing is wrong; in "fine" several things nearly are.
rule_files:
  - ../../deploy/prometheus/alerts.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'covey_members{cluster="dead", state="dead"}', values: 1x20}
      - {series: 'up{cluster="down", job="covey"}', values: 0x20}
      - {series: 'covey_has_coordinator{cluster="headless", node="a"}', values: 0x20}
      - {series: 'covey_has_coordinator{cluster="split", node="a"}', values: 1x20}
      - {series: 'covey_has_coordinator{cluster="split", node="b"}', values: 0x20}
      - {series: 'covey_healthy{cluster="ill"}', values: 0x20}
      - {series: 'covey_members{cluster="refusing", state="refused"}', values: 1x20}
      - {series: 'covey_common_knowledge{cluster="divided", node="a"}', values: 0x20}
      - {series: 'covey_common_knowledge{cluster="divided", node="b"}', values: 1x20}
      - {series: 'covey_elections_total{cluster="restless"}', values: 0+1x20}
      - {series: 'covey_ledger_healthy{cluster="broken"}', values: 0x20}
      - {series: 'covey_ledger_sync_seconds_bucket{cluster="slow", le="0.1"}', values: 0+1x20}
      - {series: 'covey_ledger_sync_seconds_bucket{cluster="slow", le="1.0"}', values: 0+9x20}
      - {series: 'covey_ledger_sync_seconds_bucket{cluster="slow", le="+Inf"}', values: 0+9x20}
      - {series: 'covey_disk_free_bytes{cluster="full"}', values: 1e9x20}
      - {series: 'covey_disk_size_bytes{cluster="full"}', values: 1e11x20}
      - {series: 'covey_clock_offset_seconds{cluster="skewed"}', values: -9x20}
      - {series: 'covey_tasks{cluster="silent", state="lost"}', values: 0x10 3x9}
      - {series: 'covey_task_outcomes_total{cluster="rebooted", outcome="lost"}', values: 0x10 3x9}
      - {series: 'covey_queue_oldest_timestamp_seconds{cluster="stalled"}', values: -3600x20}
      - {series: 'covey_tasks{cluster="stalled", state="running"}', values: 0x20}

      - {series: 'covey_members{cluster="fine", state="dead"}', values: 0x19 1}
      - {series: 'covey_members{cluster="fine", state="left"}', values: 1x20}
      - {series: 'up{cluster="fine", job="other"}', values: 0x20}
      - {series: 'covey_has_coordinator{cluster="fine"}', values: 1x19 0}
      - {series: 'covey_elections_total{cluster="fine"}', values: 0x10 2x9}
      - {series: 'covey_disk_free_bytes{cluster="fine", node="large"}', values: 1e11x20}
      - {series: 'covey_disk_size_bytes{cluster="fine", node="large"}', values: 1e13x20}
      - {series: 'covey_disk_free_bytes{cluster="fine", node="small"}', values: 1e8x20}
      - {series: 'covey_disk_size_bytes{cluster="fine", node="small"}', values: 2e8x20}
      - {series: 'covey_tasks{cluster="fine", state="lost"}', values: 3x20}
      - {series: 'covey_task_outcomes_total{cluster="fine", outcome="failed"}', values: 0+5x20}
      - {series: 'covey_queue_oldest_timestamp_seconds{cluster="fine"}', values: -3600x20}
      - {series: 'covey_tasks{cluster="fine", state="running"}', values: 8x20}

    promql_expr_test:
      - expr: count by (alertname, cluster) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="CoveyNodeDead", cluster="dead"}', value: 1}
          - {labels: '{alertname="CoveyAgentDown", cluster="down"}', value: 1}
          - {labels: '{alertname="CoveyNoCoordinator", cluster="headless"}', value: 1}
          - {labels: '{alertname="CoveyNodeCutOff", cluster="split"}', value: 1}
          - {labels: '{alertname="CoveyNodeUnhealthy", cluster="ill"}', value: 1}
          - {labels: '{alertname="CoveyNodeRefused", cluster="refusing"}', value: 1}
          - {labels: '{alertname="CoveyViewsDiffer", cluster="divided"}', value: 1}
          - {labels: '{alertname="CoveyFrequentElections", cluster="restless"}', value: 1}
          - {labels: '{alertname="CoveyLedgerFailing", cluster="broken"}', value: 1}
          - {labels: '{alertname="CoveyLedgerSlow", cluster="slow"}', value: 1}
          - {labels: '{alertname="CoveyDiskFilling", cluster="full"}', value: 1}
          - {labels: '{alertname="CoveyClockSkew", cluster="skewed"}', value: 1}
          - {labels: '{alertname="CoveyTasksLost", cluster="silent"}', value: 1}
          - {labels: '{alertname="CoveyTasksLost", cluster="rebooted"}', value: 1}
          - {labels: '{alertname="CoveyQueueStalled", cluster="stalled"}', value: 1}
