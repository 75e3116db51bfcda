# Prometheus rules, for nodes that are scraped as the job `pennon`.
groups:
  - name: pennon
    rules:
      - alert: PennonDown
        expr: absent(up{job="pennon"} == 1)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No node answers Prometheus.
      - alert: PennonNodeDown
        expr: up{job="pennon"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} does not answer. The other nodes serve its shards."
      - alert: PennonNodesDisagree
        expr: max by (job, namespace) (pennon_cluster_nodes) > min by (job, namespace) (pennon_cluster_nodes > 0)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The nodes count different numbers of live nodes. Check that each reaches the same store.
      - alert: PennonTableFailing
        expr: pennon_failing == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Table {{ $labels.table }} has an error on {{ $labels.instance }}. `pennon status` names it."
      - alert: PennonStoreFailing
        # A conditional put that loses, and a look for an object that is not there yet, are no failures.
        expr: >
          sum without (method, status) (rate(pennon_store_requests_total{status=~"5..|401|403|429|none"}[5m]))
          / sum without (method, status) (rate(pennon_store_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the store requests of {{ $labels.instance }} fail."
      - alert: PennonRepeatedFencing
        expr: changes(pennon_fencings_total[30m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps losing shards. It pauses, or reaches the store too slowly."
      - alert: PennonMergesBehind
        expr: pennon_merge_lag_seconds > 300
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Stock Lance readers of {{ $labels.table }} are {{ $value | humanizeDuration }} behind."
      - alert: PennonWritersWaitForMemory
        expr: pennon_memory_bytes{kind="reserved"} / ignoring (kind) pennon_memory_bytes{kind="limit"} > 0.7
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} slows its writers. Raise --memory, or add a node."
      - alert: PennonSlowAcknowledgements
        expr: histogram_quantile(0.99, rate(pennon_acknowledgement_seconds_bucket[5m])) > 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "On {{ $labels.instance }}, 1% of the writes take over {{ $value | humanizeDuration }}."
      - alert: PennonSlowSearches
        expr: histogram_quantile(0.99, rate(pennon_call_seconds_bucket{call=~"Search|/query"}[5m])) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "On {{ $labels.instance }}, 1% of the searches take over {{ $value | humanizeDuration }}."
      - alert: PennonReplicaBehind
        expr: pennon_replica_lag_seconds > 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is {{ $value | humanizeDuration }} behind on {{ $labels.table }}."
      - alert: PennonDiskCacheFailing
        expr: increase(pennon_disk_cache_failures_total[10m]) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The disk cache of {{ $labels.instance }} keeps failing, so reads go to the store. The log says why."
