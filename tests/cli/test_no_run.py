"""What `report` says when it finds no run."""

import pytest

from tests.support.processes import cli


@pytest.mark.parametrize("has_folder", [False, True])
def test_it_says_where_it_looked_and_what_may_be_the_reason(tmp_path, monkeypatch, has_folder):
    monkeypatch.chdir(tmp_path)
    if has_folder:
        (tmp_path / "otel-train-runs").mkdir()
    said = " ".join(cli("report", status=2).split())
    assert f"otel-train-runs under {tmp_path}" in said
    assert all(reason in said for reason in ("another node", "ended before it loaded", "may not have reached it"))
    assert "?" not in said
