rule_files: [../../deploy/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: stalled, silent, finished and healthy
    interval: 1m
    input_series:
      - {series: 'train_progress_age_seconds{train_run_id="stuck", train_rank="0"}', values: 0+60x20}
      - {series: 'train_progress_limit_seconds{train_run_id="stuck", train_rank="0"}', values: 300x20}
      - {series: 'train_progress_limit_seconds{train_run_id="dead", train_rank="0"}', values: 300x5}
      - {series: 'train_progress_limit_seconds{train_run_id="finished", train_rank="0"}', values: 300 300 0}
      - {series: 'train_progress_age_seconds{train_run_id="healthy", train_rank="0"}', values: 2x20}
      - {series: 'train_progress_limit_seconds{train_run_id="healthy", train_rank="0"}', values: 300x20}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - expr: count by (alertname, train_run_id) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="TrainingStalled", train_run_id="stuck"}', value: 1}
          - {labels: '{alertname="TrainingStalled", train_run_id="dead"}', value: 1}

  - name: a dead rank beside another role's rank of the same number
    interval: 1m
    input_series:
      - {series: 'train_progress_limit_seconds{train_run_id="a", train_role="trainer", train_rank="0"}', values: 300x5}
      - {series: 'train_progress_limit_seconds{train_run_id="a", train_role="rollout", train_rank="0"}', values: 300x20}
    promql_expr_test:
      - expr: count by (alertname, train_run_id) (ALERTS{alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: '{alertname="TrainingStalled", train_run_id="a"}', value: 1}]

  - name: straggler
    interval: 1m
    input_series:
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="0", train_kind="own"}', values: 0+40x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="1", train_kind="own"}', values: 0+59x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="b", train_rank="0", train_kind="own"}', values: 0+57x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="b", train_rank="1", train_kind="own"}', values: 0+59x40}
    alert_rule_test:
      - alertname: TrainingStraggler
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, train_run_id: a, train_rank: "1"}
            exp_annotations: {summary: Rank 1 of run a works while the others wait.}

  - name: straggler where one step in a hundred has detail
    interval: 1m
    input_series:
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="0", train_kind="own"}', values: 0+0.4x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="0", train_kind="wait"}', values: 0+0.2x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="1", train_kind="own"}', values: 0+0.6x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="1", train_kind="wait"}', values: 0x40}
      - {series: 'train_step_duration_seconds_sum{train_run_id="a", train_rank="0"}', values: 0+60x40}
      - {series: 'train_step_duration_seconds_sum{train_run_id="a", train_rank="1"}', values: 0+60x40}
    alert_rule_test:
      - alertname: TrainingStraggler
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, train_run_id: a, train_rank: "1"}
            exp_annotations: {summary: Rank 1 of run a works while the others wait.}

  - name: throughput fell in one run, another just ended, and a third has fewer steps with detail
    interval: 1m
    input_series:
      - {series: 'train_tokens_total{train_run_id="a", train_kind="real"}', values: 0+1000x130 130500+500x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_kind="own"}', values: 0+60x171}
      - {series: 'train_tokens_total{train_run_id="b", train_kind="real"}', values: 0+1000x130}
      - {series: 'train_rank_time_seconds_total{train_run_id="b", train_kind="own"}', values: 0+60x130}
      - {series: 'train_tokens_total{train_run_id="c", train_kind="real"}', values: 0+1000x130 130100+100x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="c", train_kind="own"}', values: 0+60x130 7806+6x40}
      - {series: 'train_step_duration_seconds_sum{train_run_id="c"}', values: 0+60x171}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 125m, exp_samples: []}
      - expr: count by (alertname, train_run_id) (ALERTS{alertstate="firing"})
        eval_time: 155m
        exp_samples: [{labels: '{alertname="TrainingThroughputFell", train_run_id="a"}', value: 1}]

  - name: telemetry dropped
    interval: 1m
    input_series:
      - {series: 'train_telemetry_dropped_total{train_run_id="a", train_kind="export"}', values: 0 0 0 50 50}
      - {series: 'train_telemetry_dropped_total{train_run_id="a", train_kind="disk"}', values: 0x4}
    alert_rule_test:
      - alertname: TrainingTelemetryDropped
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: info, train_run_id: a, train_kind: export}
            exp_annotations: {summary: Run a is dropping spans (export).}

  - name: a leak and a drift, beside one jump and a plateau
    interval: 1m
    input_series:
      - {series: 'train_host_memory_bytes{train_run_id="host", train_kind="process"}', values: 1000+1x150}
      - {series: 'train_device_memory_bytes{train_run_id="device", train_kind="allocated"}', values: 1000+1x150}
      - {series: 'train_host_memory_bytes{train_run_id="jump", train_kind="process"}', values: 1000x70 2000x80}
      - {series: 'train_host_memory_bytes{train_run_id="plateau", train_kind="process"}', values: 1000+10x40 1400x110}
      - {series: 'train_step_latency_seconds{train_run_id="drift", train_kind="median"}', values: 1+0.002x150}
      - {series: 'train_step_latency_seconds{train_run_id="jump", train_kind="median"}', values: 1x70 2x80}
    promql_expr_test:
      - expr: count by (alertname, train_run_id) (ALERTS{alertstate="firing"})
        eval_time: 140m
        exp_samples:
          - {labels: '{alertname="TrainingMemoryLeak", train_run_id="host"}', value: 1}
          - {labels: '{alertname="TrainingMemoryLeak", train_run_id="device"}', value: 1}
          - {labels: '{alertname="TrainingDrift", train_run_id="drift"}', value: 1}

  - name: an allocator that keeps retrying, beside one that retried once
    interval: 1m
    input_series:
      - {series: 'train_device_allocation_retries_total{train_run_id="tight"}', values: 0+1x40}
      - {series: 'train_device_allocation_retries_total{train_run_id="once"}', values: 0x15 3x25}
    promql_expr_test:
      - expr: count by (alertname, train_run_id) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="TrainingMemoryTight", train_run_id="tight"}', value: 1}]

  - name: a stage with more work is no straggler
    interval: 1m
    input_series:
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="0", train_pipeline_stage="0", train_kind="own"}', values: 0+40x40}
      - {series: 'train_rank_time_seconds_total{train_run_id="a", train_rank="1", train_pipeline_stage="1", train_kind="own"}', values: 0+59x40}
    promql_expr_test:
      - {expr: 'ALERTS', eval_time: 35m, exp_samples: []}
