apiVersion: 1
providers:
  - name: otel-train
    type: file
    options: {path: /etc/grafana/dashboards}
