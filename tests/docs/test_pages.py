import ast
import re

import pytest

from rollout_cli.config.files import load_config
from tests.support.examples import PAGES, ROOT, blocks_of


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), f"{path}#{anchor}"


def test_every_message_under_troubleshooting_is_one_of_ours():
    files = [file for package in ("rollout*", "engine_*", "trainer_*") for file in ROOT.glob(f"{package}/**/*.py")]
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text())))
    source = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    messages = re.findall(r"^\| `(.+?)` \|", (ROOT / "docs" / "troubleshooting.md").read_text(), re.MULTILINE)
    assert len(messages) > 20 and [message for message in messages if message not in source] == []


def test_the_example_of_evaluation_is_a_valid_config(tmp_path):
    (example,) = (block.text for block in blocks_of(ROOT / "docs" / "training.md") if block.language == "toml")
    (tmp_path / "mine.toml").write_text(example)
    config = load_config(str(tmp_path / "mine.toml"), ["model=m", "steps=1", "tasks.train=t", "reward=math"])
    assert config.eval_sets["hard"] == [str(tmp_path / "hard-1.jsonl"), str(tmp_path / "hard-2.jsonl")]
    assert (config.sampling.temperature, config.eval_sampling.temperature) == (1, 0)
