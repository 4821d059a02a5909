"""Models for the tests. Of the real ones, GPT-2 and DistilGPT-2 are required; the hub may refuse any other."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

REQUIRED = {"gpt2", "distilgpt2"}
NOT_RUN = "NOT RUN"
FIXTURES = Path(__file__).resolve().parent / "fixtures"

# Tests leave no packed copies in the user's cache.
os.environ["NEXTOK_CACHE_LIMIT"] = "0"


@functools.cache
def pull(name):
    return subprocess.run([os.environ["NEXTOK"], "models", "pull", name], check=False, capture_output=True, text=True)


@pytest.fixture(scope="session")
def real_model():
    """Gives a function that downloads a model and returns its name, or skips the test if the hub refuses it."""

    def fetch(name):
        pulled = pull(name)
        refusal = re.search(r"\((401|403|404)\)", pulled.stderr)
        if pulled.returncode != 0 and refusal and name not in REQUIRED:
            pytest.skip(f"{NOT_RUN}: the hub refused {name} with the status {refusal[1]}")
        assert pulled.returncode == 0, f"cannot get {name}: {pulled.stderr}"
        return name

    return fetch


@pytest.fixture(scope="session")
def tool_model(tmp_path_factory):
    """Gives a function that makes a model with random weights and the template of one format of tool calls."""

    @functools.cache
    def make(name):
        folder = shutil.copytree(FIXTURES / "tiny-qwen3", tmp_path_factory.mktemp(name) / "model")
        shutil.copy(FIXTURES / "tools" / f"{name}.jinja", folder / "chat_template.jinja")
        shutil.copy(FIXTURES / "tools" / "tokenizer.json", folder)
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8192}))
        return str(folder)

    return make


def pytest_terminal_summary(terminalreporter):
    """Names each such test, which `pytest -q` would only count."""
    refused = [report for report in terminalreporter.stats.get("skipped", []) if NOT_RUN in str(report.longrepr)]
    if refused:
        terminalreporter.section(f"WARNING: {len(refused)} of the tests DID NOT RUN", sep="!", yellow=True, bold=True)
    for report in refused:
        terminalreporter.line(f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}", yellow=True)
