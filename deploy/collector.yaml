receivers:
  otlp:
    protocols:
      # Inside the container. compose.yaml decides who can reach them.
      grpc: {endpoint: "0.0.0.0:4317"}
      http: {endpoint: "0.0.0.0:4318"}

processors:
  memory_limiter: {check_interval: 1s, limit_mib: 2048}

exporters:
  otlp_http/jaeger: {endpoint: "http://jaeger:4318"}
  otlp_http/prometheus: {endpoint: "http://prometheus:9090/api/v1/otlp"}
  # For `otel-train report`, where the nodes share no disk.
  file:
    path: /records/traces.jsonl
    format: json
    rotation: {max_megabytes: 256, max_backups: 8, max_days: 7}

service:
  pipelines:
    traces: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/jaeger, file]}
    metrics: {receivers: [otlp], processors: [memory_limiter], exporters: [otlp_http/prometheus]}
