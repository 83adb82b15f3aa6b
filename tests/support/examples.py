"""Follows a page of the docs: saves its titled blocks as files, and runs the others in order."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
URL = "http://127.0.0.1:8000"
_BLOCK = re.compile(r'(<!-- not run: .+ -->\n)?^```(\w*)(?: title="(.+)")?\n((?:.*\n)*?)```$', re.MULTILINE)


class Block(NamedTuple):
    language: str
    title: str | None
    text: str


def blocks_of(page):
    return [Block(*match.groups()[1:]) for match in _BLOCK.finditer(page.read_text()) if not match[1]]


def has_examples(page):
    return any(block.language in ("sh", "python") for block in blocks_of(page))


def follow(page, folder, model, url=URL, environment=os.environ):
    """With `model` in place of the docs' own, and `url` as their server. Returns what was printed."""
    paths = os.pathsep.join([str(Path(sys.executable).parent), str(ROOT / ".venv" / "bin"), environment["PATH"]])
    printed = ""
    for language, title, text in blocks_of(page):
        text = text.replace(MODEL, model).replace(URL, url)
        if model != MODEL:
            text = text.replace("train quickstart", f"train quickstart model={model} engine.max_model_len=128 steps=1")
        if title:
            (folder / title).write_text(text)
        if command := {"sh": ["bash", "-ec"], "python": [sys.executable, "-c"]}.get(language):
            options = {"cwd": folder, "env": {**environment, "PATH": paths}, "capture_output": True, "text": True}
            result = subprocess.run([*command, text], **options)
            assert result.returncode == 0, f"{text}\n{result.stdout}\n{result.stderr}"
            printed += result.stdout
    return printed
