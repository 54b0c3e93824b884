global:
  evaluation_interval: 30s

rule_files: [alerts.yaml]

otlp:
  translation_strategy: UnderscoreEscapingWithSuffixes
  promote_resource_attributes: [train.run.id, train.rank, host.name]

storage:
  tsdb:
    out_of_order_time_window: 30m  # Retries, and nodes whose clocks differ.
