import importlib
import sys

import pytest

from rollout import load_reward, rewards

SCORE = "def score(task, completion): return {}\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files under `work`, the working directory, or under `site`, which stands for the installed packages."""

    def write(path, text=""):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
        importlib.invalidate_caches()

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("sys.path", [*filter(None, sys.path), str(tmp_path / "site")])
    yield write
    for name in [name for name in sys.modules if name.startswith("graders")]:
        del sys.modules[name]


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize(
    ("files", "name"),
    [
        (["graders.py"], "graders"),
        (["graders/__init__.py"], "graders"),
        (["graders/__init__.py", "graders/sums.py"], "graders.sums"),
        (["graders/sums.py"], "graders.sums"),
    ],
)
def test_the_users_module_comes_before_an_installed_one_and_does_not_replace_it(write, files, name, is_imported):
    for file in ("graders/__init__.py", "graders/sums.py"):
        write(f"site/{file}", SCORE.format(1))
    for file in files:
        write(f"work/{file}", SCORE.format(2))
    if is_imported:
        importlib.import_module(name)
    assert load_reward(f"{name}:score")({}, None) == 2
    assert importlib.import_module(name).score({}, None) == 1


def test_a_worker_process_runs_the_users_module_too(write):
    write("site/graders/__init__.py")
    write("work/graders/values.py", "def two(): return 2\n")
    write("work/graders/sums.py", "from .values import two\n" + SCORE.format("two()"))
    assert rewards.isolated(load_reward("graders.sums:score"), timeout=60)({}, None) == 2


def test_a_file_may_have_the_name_of_a_standard_module_and_import_that(write, caplog):
    write("work/math.py", "import math\n" + SCORE.format("math.sqrt(9)"))
    assert load_reward("math:score")({}, None) == 3 and not caplog.text


def test_a_folder_of_data_does_not_hide_an_installed_package(write):
    write("site/graders/__init__.py", SCORE.format(1))
    write("work/graders/results.csv")
    assert load_reward("graders:score")({}, None) == 1


@pytest.mark.parametrize("source", ["graders_main", "graders_main.py"])
def test_a_neighbour_that_an_installed_package_hides_is_named(write, caplog, source):
    write("site/graders.py")
    write("work/graders.py")
    write("work/graders_main.py", "import graders\n" + SCORE.format(1))
    load_reward(f"{source}:score")
    assert "imports the installed graders, not" in caplog.text and "work/graders.py" in caplog.text
