"""A colleague's archive of a run."""

import io
import json
import shutil
import tarfile
import tempfile
import zipfile

import pytest

import otel_train
from otel_train.analysis.reading import archives
from tests.recorded.archives import LABELLED
from tests.support import records
from tests.support.processes import ROOT, cli, report

RUN = ROOT / "tests/data/format-1/demo"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "a/b/scratch").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def tar_of(path, files, links=()):
    with tarfile.open(path, "w:gz") as archive:
        for name, kind, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = kind, str(target)
            archive.addfile(link)
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def zip_of(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def files_of_run(prefix):
    return {f"{prefix}{path.name}": path.read_bytes() for path in RUN.iterdir()}


@pytest.mark.parametrize("form", ["tar", "gztar", "bztar", "xztar", "zip"])
def test_each_form_reads_as_the_folder_does_and_leaves_nothing_behind(tmp_path, scratch, form):
    assert report(shutil.make_archive(tmp_path / "run", form, RUN.parent)) == report(RUN)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("prefix", ["", "./", "home/a user/otel-train-runs/demo/", "otel-train-runs\\demo\\"])
@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_it_may_have_been_packed_from_any_folder_and_on_any_system(tmp_path, pack, prefix):
    strays = {"__MACOSX/demo/._run.json": b"\0\5", f"{prefix}._rank-0.jsonl": b"\0\5", "model.safetensors": b"\0"}
    assert report(pack(tmp_path / "run (1)", files_of_run(prefix) | strays)) == report(RUN)


def test_each_nodes_part_of_a_run_comes_together(tmp_path):
    files = {f"node-{'rank-1' in name}/demo/{name}": content for name, content in files_of_run("").items()}
    assert report(zip_of(tmp_path / "nodes.zip", files)) == report(RUN)


def test_a_whole_project_gives_its_runs_by_their_ids_and_nothing_else(tmp_path):
    with tarfile.open(LABELLED / "finished.tar.xz") as archive:
        other = {f"b/run/{one.name.partition('/')[2]}": archive.extractfile(one).read() for one in archive}
    strays = {"wandb/run.json": b"{}", "output/demo/completions.jsonl": b'{"text": 1}\n'}
    project = tar_of(tmp_path / "project.tgz", files_of_run("a/run/") | other | strays)
    assert report(project, "--run", "demo") == report(RUN)
    entries = json.loads(cli("list", project, "--json"))
    assert [(one["run_id"], one["steps"], one["path"]) for one in entries] == [
        ("demo", 6, str(project)),
        ("finished", 12, str(project)),
    ]


def test_a_history_and_a_collectors_file_are_read_too(tmp_path):
    archive = shutil.make_archive(tmp_path / "long", "gztar", ROOT / "tests/data/format-1-history")
    assert [row["step"] for row in otel_train.read(archive).steps] == list(range(1, 301))
    source = records.write(tmp_path / "traces.jsonl")
    assert report(zip_of(tmp_path / "traces.zip", {"out/traces.json": source.read_bytes()})) == report(source)


def test_no_member_is_written_outside_the_scratch_folder(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept.jsonl").write_text("kept")
    files = files_of_run("demo/") | dict.fromkeys(
        ("../../up.jsonl", f"{outside}/absolute.jsonl", "link/through.jsonl", "other/hard.jsonl"), b"\n"
    )
    links = [("link", tarfile.SYMTYPE, outside), ("other/hard.jsonl", tarfile.LNKTYPE, outside / "kept.jsonl")]
    made = [tar_of(tmp_path / "run.tar.gz", files, links), zip_of(tmp_path / "run.zip", files)]
    before = set(tmp_path.rglob("*"))
    assert [report(archive)["steps"] for archive in made] == [6, 6]
    assert (set(tmp_path.rglob("*")), (outside / "kept.jsonl").read_text()) == (before, "kept")


@pytest.mark.parametrize("pack", [tar_of, zip_of])
def test_one_that_is_too_large_empty_or_cut_off_is_refused_with_the_cause(tmp_path, scratch, monkeypatch, pack):
    whole = pack(tmp_path / "whole", files_of_run("demo/"))
    (tmp_path / "cut").write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    assert "cut off" in cli("report", tmp_path / "cut", status=2)
    assert "has no run in it" in cli("report", pack(tmp_path / "other", {"notes.txt": b"1"}), status=2)
    monkeypatch.setattr(archives, "MAX_MEMBERS", 2)
    assert "limit of 2 files" in cli("report", whole, status=2)
    monkeypatch.setattr(archives, "MAX_BYTES", 100)
    assert "Unpack it, and give the folder" in cli("report", pack(tmp_path / "large", {"a": b"0" * 101}), status=2)
    assert list(scratch.iterdir()) == []


def test_runs_with_a_label_a_start_up_modules_and_an_account_of_memory_open_whole():
    """Twelve steps of SFT with LoRA, and a job that a long sample ran out of a simulated device's memory."""
    finished, failed = (report(LABELLED / f"{name}.tar.xz") for name in ("finished", "out-of-memory"))
    assert (finished["run_name"], finished["steps"], finished["job"]["endings"][0]["how"]) == (
        "sft-lora-r8",
        12,
        "finished",
    )
    assert "imports" in [entry["stage"] for entry in finished["startup"]]
    assert "LlamaAttention" in [entry["name"] for entry in finished["modules"]]
    assert (failed["findings"][0]["kind"], failed["findings"][0]["phase"]) == ("crash", "forward")
    assert (failed["memory"]["at"], max(by_kind := failed["memory"]["by_kind"], key=by_kind.get)) == (
        "error",
        "activations",
    )
    assert not any("damaged" in note or "cut off" in note for note in finished["notes"] + failed["notes"])
