import re

import pytest
import torch

from otel_train.cli import doctor
from tests.support.processes import cli


def words(text):
    return " ".join(text.split())


def test_a_healthy_setup_sends_a_test_span_and_shows_no_secret(endpoint, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=sesame")
    monkeypatch.setenv("OTEL_TRAIN_TIMING", "sync")
    text = words(cli("doctor"))
    for expected in (
        "Installed",
        f"torch {torch.__version__.partition('+')[0]}",
        torch.cuda.get_device_name() if torch.cuda.is_available() else "timing, no MFU",
        "OTEL_TRAIN_TIMING=sync",
        "HEADERS=(hidden)",
        "accepted a test span",
    ):
        assert expected in text
    assert "sesame" not in text
    assert len(set(re.findall(r"(host|events|sync) timing", text))) == 1
    assert endpoint.spans.one("doctor").resource["service.name"] == "otel-train-doctor"


@pytest.mark.slow
def test_mistakes_are_explained(endpoint, monkeypatch, warnings):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint.over_grpc())
    monkeypatch.setenv("OTEL_TRAIN_TIMNG", "sync")
    monkeypatch.setenv("OTEL_TRAIN_HANG_SECONDS", "soon")
    text = words(cli("doctor", status=1))
    for expected in ("Did you mean OTEL_TRAIN_TIMING?", "must be a number above 0", "did not accept", "PROTOCOL=grpc"):
        assert expected in text
    warnings()


@pytest.mark.parametrize(
    ("url", "protocol", "reason", "advice"),
    [
        ("http://collector:4317", "http/protobuf", "", "Port 4317 is for gRPC"),
        ("http://collector:4318", "grpc", "", "Port 4318 is for HTTP"),
        ("http://collector:16686", "http/protobuf", "", "web interface"),
        ("collector:4318", "http/protobuf", "", "http://"),
        ("http://collector:4318/v1/traces", "http/protobuf", "HTTP 404", "leave it off"),
        ("https://collector", "http/protobuf", "HTTP 401", "token"),
    ],
)
def test_the_usual_mistakes_with_an_endpoint(url, protocol, reason, advice):
    assert advice in doctor.likely_mistake(url, protocol, reason)
