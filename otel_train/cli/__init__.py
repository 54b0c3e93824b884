"""The `otel-train` command."""
