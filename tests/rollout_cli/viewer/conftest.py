import pytest

from tests.rollout_cli.viewer.runs import fill, new_run


@pytest.fixture
def writer(tmp_path):
    """An empty run that is still going: it holds the folder's lock."""
    with new_run(tmp_path / "run") as run:
        yield run


@pytest.fixture
def filled(writer):
    fill(writer)
    return writer
