# docker compose -f deploy/compose.yaml up -d
# Everything listens on 127.0.0.1. Only compose.token.yaml can open the OTLP ports to a cluster.
name: otel-train

x-service: &service
  restart: unless-stopped
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

services:
  collector:
    <<: *service
    image: otel/opentelemetry-collector-contrib:0.159.0
    command: ["--config=/etc/otelcol/collector.yaml"]
    volumes:
      - ./collector.yaml:/etc/otelcol/collector.yaml:ro
      - records:/records
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on:
      permissions: {condition: service_completed_successfully}
      jaeger: {condition: service_started}
      prometheus: {condition: service_started}

  jaeger:
    <<: *service
    image: jaegertracing/jaeger:2.20.0
    command: ["--config=/etc/jaeger/jaeger.yaml"]
    volumes:
      - ./jaeger.yaml:/etc/jaeger/jaeger.yaml:ro
      - jaeger:/badger
    ports: ["127.0.0.1:16686:16686"]
    depends_on:
      permissions: {condition: service_completed_successfully}

  # New volumes belong to root, while Jaeger and the Collector run as 10001.
  permissions:
    image: jaegertracing/jaeger:2.20.0
    restart: "no"
    user: root
    entrypoint: ["/bin/sh", "-c", "chown 10001:10001 /badger /records"]
    volumes: ["jaeger:/badger", "records:/records"]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.13.1
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *service
    image: grafana/grafana:13.1.0
    environment:
      # Viewing needs no login, and there is no admin account to guess.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"  # Otherwise it downloads plugins as it starts.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/otel-train.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/otel-train.yaml:ro
      - ../dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus]

volumes: {records: {}, jaeger: {}, prometheus: {}, grafana: {}}
