groups:
  - name: otel-train
    rules:
      # The limit is 0 once training has ended. A rank that falls silent before that is dead, or holds the GIL.
      - alert: TrainingStalled
        expr: |
          count by (train_run_id) (
            (train_progress_age_seconds > (train_progress_limit_seconds > 0))
            or
            (last_over_time(train_progress_limit_seconds[30m]) > 0
              unless on (train_run_id, train_role, train_pipeline_stage, train_rank) last_over_time(train_progress_limit_seconds[5m]))
          )
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value }} rank(s) of run {{ $labels.train_run_id }} make no progress. `otel-train report` names the one at fault."

      # The share of the time for which a rank works. Only steps with detail tell, so they stand for the others.
      - record: train_rank:own_time:share
        expr: |
          sum without (train_kind) (rate(train_rank_time_seconds_total{train_kind="own"}[15m]))
            * rate(train_step_duration_seconds_sum[15m])
            / sum without (train_kind) (rate(train_rank_time_seconds_total[15m]) > 0)
          or sum without (train_kind) (rate(train_rank_time_seconds_total{train_kind="own"}[15m]))

      - alert: TrainingStraggler
        expr: |
          sum by (train_run_id, train_role, train_pipeline_stage, train_rank) (train_rank:own_time:share)
            - on (train_run_id, train_role, train_pipeline_stage) group_left
          quantile by (train_run_id, train_role, train_pipeline_stage) (0.25, train_rank:own_time:share)
            > 0.15
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.train_rank }} of run {{ $labels.train_run_id }} works while the others wait."

      # Tokens for each second of the steps with detail, so that neither the end of a run nor its budget is a fall.
      - alert: TrainingThroughputFell
        expr: |
          (
            sum by (train_run_id) (rate(train_tokens_total{train_kind="real"}[15m]))
              / sum by (train_run_id) (rate(train_rank_time_seconds_total[15m]))
          ) < 0.8 * (
            sum by (train_run_id) (rate(train_tokens_total{train_kind="real"}[2h] offset 15m))
              / sum by (train_run_id) (rate(train_rank_time_seconds_total[2h] offset 15m))
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Run {{ $labels.train_run_id }} trains on over 20% fewer tokens a second than before."

      # Three half hours in a row, each above the one before. One jump is no leak, and no drift.
      - alert: TrainingMemoryLeak
        expr: |
          min_over_time(train_host_memory_bytes[30m]) > 1.01 * min_over_time(train_host_memory_bytes[30m] offset 30m)
          and min_over_time(train_host_memory_bytes[30m] offset 30m) > 1.01 * min_over_time(train_host_memory_bytes[30m] offset 60m)
          and min_over_time(train_host_memory_bytes[30m] offset 60m) > 1.01 * min_over_time(train_host_memory_bytes[30m] offset 90m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The host memory of rank {{ $labels.train_rank }} of run {{ $labels.train_run_id }} grows steadily."

      - alert: TrainingMemoryLeak
        expr: |
          min_over_time(train_device_memory_bytes{train_kind="allocated"}[30m]) > 1.01 * min_over_time(train_device_memory_bytes{train_kind="allocated"}[30m] offset 30m)
          and min_over_time(train_device_memory_bytes{train_kind="allocated"}[30m] offset 30m) > 1.01 * min_over_time(train_device_memory_bytes{train_kind="allocated"}[30m] offset 60m)
          and min_over_time(train_device_memory_bytes{train_kind="allocated"}[30m] offset 60m) > 1.01 * min_over_time(train_device_memory_bytes{train_kind="allocated"}[30m] offset 90m)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The device memory of rank {{ $labels.train_rank }} of run {{ $labels.train_run_id }} grows steadily."

      # A few retries follow many a change of shape. They must go on.
      - alert: TrainingMemoryTight
        expr: increase(train_device_allocation_retries_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Rank {{ $labels.train_rank }} of run {{ $labels.train_run_id }} keeps emptying its allocator's cache, and may run out of memory."

      - alert: TrainingDrift
        expr: |
          avg by (train_run_id) (avg_over_time(train_step_latency_seconds{train_kind="median"}[30m]))
            > 1.02 * avg by (train_run_id) (avg_over_time(train_step_latency_seconds{train_kind="median"}[30m] offset 30m))
          and avg by (train_run_id) (avg_over_time(train_step_latency_seconds{train_kind="median"}[30m] offset 30m))
            > 1.02 * avg by (train_run_id) (avg_over_time(train_step_latency_seconds{train_kind="median"}[30m] offset 60m))
          and avg by (train_run_id) (avg_over_time(train_step_latency_seconds{train_kind="median"}[30m] offset 60m))
            > 1.02 * avg by (train_run_id) (avg_over_time(train_step_latency_seconds{train_kind="median"}[30m] offset 90m))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The steps of run {{ $labels.train_run_id }} get steadily slower. `otel-train report` says where."

      - alert: TrainingTelemetryDropped
        expr: sum by (train_run_id, train_kind) (increase(train_telemetry_dropped_total[10m])) > 0
        labels: {severity: info}
        annotations:
          summary: "Run {{ $labels.train_run_id }} is dropping spans ({{ $labels.train_kind }})."
