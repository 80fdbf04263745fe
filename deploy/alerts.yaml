# Scrape /metrics as the job "streamnb", with the score token as the bearer token.
groups:
  - name: streamnb
    rules:
      - alert: StreamnbDown
        expr: up{job="streamnb"} == 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} is down. If it exited, its last log line has the cause."
      - alert: StreamnbStale
        expr: streamnb_stale == 1 unless streamnb_stopped_partitions > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} cannot reach the log or the store."
      - alert: StreamnbIngestionStopped
        expr: streamnb_stopped_partitions > 0
        for: 1m
        labels: { severity: page }
        annotations:
          summary: "{{ $value }} partitions have stopped, so {{ $labels.instance }} serves stale scores. `streamnb status` has the cause."
      - alert: StreamnbFallingBehind
        expr: sum by (instance) (streamnb_lag_records) > 60 * sum by (instance) (rate(streamnb_events_total[5m])) + 1000
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} lags by more than a minute. Add workers before retention deletes unread records."
      - alert: StreamnbNotSaving
        expr: streamnb_snapshot_age_seconds > 600 and rate(streamnb_events_total[5m]) > 0
        for: 5m
        labels: { severity: page }
        annotations:
          summary: "{{ $labels.instance }} consumes events, but has written no checkpoint for ten minutes."
      - alert: StreamnbRefusingEvents
        expr: rate(streamnb_refused_events_total[10m]) > 0.01 * rate(streamnb_events_total[10m])
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of events are rejected. Run `streamnb dead-letters`."
      - alert: StreamnbUnknownProducts
        expr: rate(streamnb_skipped_lines_total[10m]) > 0.01 * (rate(streamnb_lines_total[10m]) + rate(streamnb_skipped_lines_total[10m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Over 1% of lines are skipped, usually because their product id is not in the catalogue. Update the lookup file."
      - alert: StreamnbSlowQueries
        expr: histogram_quantile(0.99, sum by (le, instance) (rate(streamnb_query_seconds_bucket[5m]))) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a p99 query latency above 10 ms."
      - alert: StreamnbTraitMissing
        expr: streamnb_trait_known_ratio < 0.5 * avg_over_time(streamnb_trait_known_ratio[1d])
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The share of orders with {{ $labels.trait }} is below half of its daily average. A producer may have changed."
      - alert: StreamnbWorseThanPopularity
        expr: streamnb_live_log_loss{scorer="blend"} > ignoring (scorer) (streamnb_live_log_loss{scorer="popularity"} + 0.05)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The blend has a higher log loss than the popularity baseline. Run `streamnb snapshots diff`."
      - alert: StreamnbPromotionsInvalid
        expr: streamnb_promotions_invalid == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The box {{ $labels.box }} uses its previous promotions, because the file is invalid. Run `streamnb check`."
      - alert: StreamnbDecisionLogBehind
        expr: min_over_time(streamnb_buffered_decisions[5m]) > 10000 or increase(streamnb_dropped_decisions_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write its decision log. Run `streamnb check`."
