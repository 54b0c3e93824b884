# Add with a second -f, to make the OTLP ports ask for a bearer token.
# OTLP_BIND=0.0.0.0 then opens those two ports, and only those, to a cluster.
services:
  collector:
    command: ["--config=/etc/otelcol/collector.yaml", "--config=/etc/otelcol/token.yaml"]
    environment:
      OTLP_TOKEN: ${OTLP_TOKEN:?set OTLP_TOKEN to a long random string}
    volumes: ["./collector.token.yaml:/etc/otelcol/token.yaml:ro"]
    ports: !override
      - ${OTLP_BIND:-127.0.0.1}:4317:4317
      - ${OTLP_BIND:-127.0.0.1}:4318:4318
