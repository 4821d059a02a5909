"""examples/ray_batch.py on a real local Ray. Ray probes outside addresses, so .ci/run gives this only a loopback."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
NEXTOK = os.environ["NEXTOK"]
OPTIONS = ["--model", str(ROOT / "tests/fixtures/tiny-gpt2"), "--max-tokens", "60", "--seed", "3"]
KINDS = [{}, {"temperature": 0}, {"beams": 3}, {"samples": 2, "logprobs": 1}, {"ID": "named", "topic": "é"}]
ODD = ["", '{"prompt": "torn', '"bare text"', "[1]", "{}", '{"id": [], "prompt": "a"}', '{"id": "k", "top_p": 7}']


def wait_for_lines(path, count, driver):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert driver.poll() is None
        time.sleep(0.01)


def a_nextok_below(driver):
    return next(child for child in psutil.Process(driver.pid).children(recursive=True) if child.name() == "nextok")


def test_the_bytes_are_those_of_one_run_though_a_process_and_a_worker_die(tmp_path):
    rows = [json.dumps({"prompt": "The keeper " * (1 + row % 9)} | KINDS[row % len(KINDS)]) for row in range(1500)]
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n".join(rows[:7] + ODD + rows[7:] + ODD), encoding="utf-8-sig")
    alone = subprocess.run([NEXTOK, "batch", source, *OPTIONS], capture_output=True, check=False)

    own = ["--workers", "2", "--chunk", "10", "--nextok", NEXTOK]
    command = [sys.executable, ROOT / "examples/ray_batch.py", source, output, *own, "--", *OPTIONS]
    driver = subprocess.Popen(command, env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": "local"})
    try:
        wait_for_lines(output, 50, driver)
        a_nextok_below(driver).parent().kill()
        wait_for_lines(output, 400, driver)
        a_nextok_below(driver).kill()
        assert driver.wait(timeout=300) == alone.returncode == 3
    finally:
        driver.terminate()
    assert output.read_bytes() == alone.stdout
