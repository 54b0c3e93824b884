# Add with a second -f, to make the OTLP ports ask for a bearer token.
services:
  collector:
    command: ["--config=/etc/otelcol/collector.yaml", "--config=/etc/otelcol/token.yaml"]
    environment:
      OTLP_TOKEN: ${OTLP_TOKEN:?set OTLP_TOKEN to a long random string}
    volumes: ["./collector.token.yaml:/etc/otelcol/token.yaml:ro"]
