# For `promtool test rules`: a healthy node fires no alert, and one with every fault fires them all.
rule_files: [../deploy/alerts.yaml]
tests:
  - name: healthy
    interval: 1m
    input_series:
      - { series: 'up{job="pennon"}', values: 1+0x40 }
      - { series: 'pennon_cluster_nodes{instance="a"}', values: 2+0x40 }
      - { series: 'pennon_cluster_nodes{instance="b"}', values: 2+0x40 }
      - { series: pennon_failing, values: 0+0x38 1 1 }
      - { series: 'pennon_store_requests_total{status="200"}', values: 0+100x40 }
      - { series: 'pennon_store_requests_total{status="404"}', values: 0+100x40 }
      - { series: 'pennon_store_requests_total{status="412"}', values: 0+100x40 }
      - { series: 'pennon_store_requests_total{status="503"}', values: 0+1x40 }
      # One pause, which cost it many shards.
      - { series: pennon_fencings_total, values: 0+0x30 16+0x10 }
      - { series: pennon_merge_lag_seconds, values: 40+0x40 }
      - { series: 'pennon_memory_bytes{kind="limit"}', values: 100+0x40 }
      - { series: 'pennon_memory_bytes{kind="reserved"}', values: 40+0x40 }
      - { series: 'pennon_memory_bytes{kind="cached"}', values: 90+0x40 }
      - { series: 'pennon_acknowledgement_seconds_bucket{le="0.1"}', values: 0+100x40 }
      - { series: 'pennon_acknowledgement_seconds_bucket{le="+Inf"}', values: 0+100x40 }
      - { series: 'pennon_call_seconds_bucket{call="Optimize",le="13"}', values: 0+100x40 }
      - { series: 'pennon_call_seconds_bucket{call="Optimize",le="+Inf"}', values: 0+100x40 }
      - { series: pennon_replica_lag_seconds, values: 1+0x40 }
      - { series: pennon_disk_cache_failures_total, values: 0+0x30 50+0x10 }
    promql_expr_test:
      - { expr: 'ALERTS{alertstate="firing"}', eval_time: 40m, exp_samples: [] }

  - name: faulty
    interval: 1m
    input_series:
      - { series: 'up{job="pennon"}', values: 0+0x40 }
      - { series: 'pennon_cluster_nodes{instance="a"}', values: 2+0x40 }
      - { series: 'pennon_cluster_nodes{instance="b"}', values: 1+0x40 }
      - { series: pennon_failing, values: 1+0x40 }
      - { series: 'pennon_store_requests_total{status="200"}', values: 0+100x40 }
      - { series: 'pennon_store_requests_total{status="503"}', values: 0+10x40 }
      - { series: pennon_fencings_total, values: 0+1x40 }
      - { series: pennon_merge_lag_seconds, values: 0+60x40 }
      - { series: 'pennon_memory_bytes{kind="limit"}', values: 100+0x40 }
      - { series: 'pennon_memory_bytes{kind="reserved"}', values: 75+0x40 }
      - { series: 'pennon_acknowledgement_seconds_bucket{le="13"}', values: 0+100x40 }
      - { series: 'pennon_acknowledgement_seconds_bucket{le="+Inf"}', values: 0+100x40 }
      - { series: 'pennon_call_seconds_bucket{call="Search",le="13"}', values: 0+100x40 }
      - { series: 'pennon_call_seconds_bucket{call="Search",le="+Inf"}', values: 0+100x40 }
      - { series: pennon_replica_lag_seconds, values: 0+60x40 }
      - { series: pennon_disk_cache_failures_total, values: 0+1x40 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - { labels: '{alertname="PennonDown"}', value: 1 }
          - { labels: '{alertname="PennonNodeDown"}', value: 1 }
          - { labels: '{alertname="PennonNodesDisagree"}', value: 1 }
          - { labels: '{alertname="PennonTableFailing"}', value: 1 }
          - { labels: '{alertname="PennonStoreFailing"}', value: 1 }
          - { labels: '{alertname="PennonRepeatedFencing"}', value: 1 }
          - { labels: '{alertname="PennonMergesBehind"}', value: 1 }
          - { labels: '{alertname="PennonWritersWaitForMemory"}', value: 1 }
          - { labels: '{alertname="PennonSlowAcknowledgements"}', value: 1 }
          - { labels: '{alertname="PennonSlowSearches"}', value: 1 }
          - { labels: '{alertname="PennonReplicaBehind"}', value: 1 }
          - { labels: '{alertname="PennonDiskCacheFailing"}', value: 1 }
