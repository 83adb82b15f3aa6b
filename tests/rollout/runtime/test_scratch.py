import subprocess
import sys

from rollout.runtime.scratch import locked_folder

OWNER = """
import pathlib, sys
from rollout.runtime.scratch import locked_folder
with locked_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").mkdir()
    print(folder, flush=True)
    input()
"""


def test_the_next_folder_clears_those_of_dead_owners_and_no_other(tmp_path):
    (users := tmp_path / "rollout-notes").mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        theirs = tmp_path / owner.stdout.readline().decode().strip()
        with locked_folder(tmp_path) as first, locked_folder(tmp_path) as second:
            assert set(tmp_path.iterdir()) == {users, theirs, first, second}
        owner.kill()
        owner.wait()
    assert theirs.exists()
    with locked_folder(tmp_path) as ours:
        assert set(tmp_path.iterdir()) == {users, ours}
    assert list(tmp_path.iterdir()) == [users]
