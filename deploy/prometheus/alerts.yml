# docs/monitoring.md says what to do about each. The labels cluster and node come from /targets.
groups:
  - name: covey
    rules:
      - alert: CoveyNodeDead
        expr: max by (cluster) (covey_members{state="dead"}) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} node(s) of {{ $labels.cluster }} are dead"
          description: "covey nodes names them. Bring them back, or use covey forget NODE."

      - alert: CoveyAgentDown
        expr: up{job="covey"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus cannot reach {{ $labels.node }}"
          description: "Check the host and its agent, and that the metrics port is open."

      - alert: CoveyNoCoordinator
        expr: max by (cluster) (covey_has_coordinator) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.cluster }} has no coordinator, so no job starts"
          description: "Bring back a majority of the voters that covey status lists."

      - alert: CoveyNodeCutOff
        expr: covey_has_coordinator == 0 and on (cluster) max by (cluster) (covey_has_coordinator) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} cannot reach the coordinator"
          description: "covey status on that node says why."

      - alert: CoveyNodeUnhealthy
        expr: covey_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} is unhealthy and gets no work"
          description: "covey status gives the reason."

      - alert: CoveyNodeRefused
        expr: max by (cluster) (covey_members{state="refused"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} node(s) are kept out of {{ $labels.cluster }}"
          description: "covey nodes gives the reason."

      - alert: CoveyViewsDiffer
        expr: min by (cluster) (covey_common_knowledge) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The nodes of {{ $labels.cluster }} disagree on who is a member"
          description: "Check that UDP and TCP pass both ways between all nodes."

      - alert: CoveyFrequentElections
        expr: max by (cluster) (increase(covey_elections_total[30m])) > 5
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.cluster }} keeps changing its coordinator"
          description: "Check the voters' disks, load and network."

      - alert: CoveyLedgerFailing
        expr: covey_ledger_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The ledger on {{ $labels.node }} does not work"
          description: "covey status on that node gives the cause."

      - alert: CoveyLedgerSlow
        expr: histogram_quantile(0.9, rate(covey_ledger_sync_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The ledger on {{ $labels.node }} takes over 100 ms to sync"
          description: "Move the node's folder to a faster disk, or give the node --no-vote."

      - alert: CoveyDiskFilling
        expr: covey_disk_free_bytes < 5 * 2^30 and covey_disk_free_bytes / covey_disk_size_bytes < 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.node }} is nearly full"
          description: "Make room before the node becomes unhealthy."

      - alert: CoveyClockSkew
        expr: abs(covey_clock_offset_seconds) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The clocks of {{ $labels.node }} and the coordinator differ"
          description: "Run NTP on both."

      - alert: CoveyTasksLost
        expr: >-
          max by (cluster) (increase(covey_task_outcomes_total{outcome=~"lost|lease_expired"}[15m]) > 0
          or delta(covey_tasks{state="lost"}[15m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "Tasks of {{ $labels.cluster }} were lost with their node"
          description: "covey events tells which. Use covey retry --lost JOB once the node is surely down."

      - alert: CoveyQueueStalled
        expr: >-
          time() - covey_queue_oldest_timestamp_seconds > 3600
          and ignoring (state) covey_tasks{state="running"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A job has waited an hour while {{ $labels.cluster }} runs nothing"
          description: "covey why JOB says what it waits for."
