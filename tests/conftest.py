"""Real models for the tests. GPT-2 and DistilGPT-2 are required; the hub may refuse any other."""

import functools
import os
import re
import subprocess

import pytest

REQUIRED = {"gpt2", "distilgpt2"}
NOT_RUN = "NOT RUN"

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


def pytest_terminal_summary(terminalreporter):
    """Names each such test, which `pytest -q` would only count."""
    refused = [report for report in terminalreporter.stats.get("skipped", []) if NOT_RUN in str(report.longrepr)]
    if refused:
        terminalreporter.section(f"WARNING: {len(refused)} of the tests DID NOT RUN", sep="!", yellow=True, bold=True)
    for report in refused:
        terminalreporter.line(f"{report.nodeid}: {report.longrepr[2].removeprefix('Skipped: ')}", yellow=True)
