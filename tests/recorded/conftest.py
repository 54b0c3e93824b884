import pytest

from tests.recorded import archives


@pytest.fixture(scope="session")
def fill():
    """The function that puts a group's runs into a folder. `make accuracy` has one that runs the jobs."""
    return archives.unpack


@pytest.fixture(scope="session")
def recorded(fill, tmp_path_factory):
    """A function from a name, such as `loops/slow_rows`, to that run's folder."""
    folders = {}

    def folder_of(name):
        group, run = name.split("/")
        if group not in folders:
            folders[group] = tmp_path_factory.mktemp(group)
            fill(group, folders[group])
        return folders[group] / "otel-train-runs" / run

    return folder_of
