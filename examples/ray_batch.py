"""Runs a JSON Lines file of prompts on a Ray cluster, and writes the very file that `nextok batch` would.

    python examples/ray_batch.py prompts.jsonl answers.jsonl --workers 8 -- --model gpt2 --max-tokens 64

Options after `--` go to `nextok batch`. Each actor keeps one such process, so the model loads once. Every node needs
`nextok`, and the model or a way to download it. RAY_ADDRESS names the cluster; without one, Ray starts here.
"""

import argparse
import itertools
import json
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import ray

RETRIES = 5
CHUNKS_PER_WORKER = 2


class Row(NamedTuple):
    text: bytes
    line: int
    # Its place among the rows, if that is its id.
    number: int | None


class Worker:
    def __init__(self, command: list[str]) -> None:
        self.command = command
        self.process: subprocess.Popen[bytes] | None = None

    def run(self, rows: list[bytes]) -> list[bytes]:
        if self.process is None:
            self.process = subprocess.Popen(self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            # The first row settles the format, so it must be an object.
            return self.run([b"{}", *rows])[1:]
        stdin, stdout = self.process.stdin, self.process.stdout
        assert stdin and stdout

        def feed() -> None:
            stdin.writelines(row + b"\n" for row in rows)
            stdin.flush()

        # Reading and writing at once keeps either pipe from filling up.
        with ThreadPoolExecutor(1) as feeder:
            feeder.submit(feed)
            answers = [stdout.readline() for _ in rows]
        if not answers[-1].endswith(b"\n"):
            status, self.process = self.process.wait(), None
            raise RuntimeError(f"nextok ended with status {status}")
        return answers


def read_rows(lines: Iterable[bytes]) -> Iterator[Row]:
    """A row's seed comes from its id, and a worker sees only some of the rows, so the ids are settled here."""
    texts = (text.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") for text in lines)
    filled = ((line, text) for line, text in enumerate(texts, 1) if text.strip())
    for number, (line, text) in enumerate(filled, 1):
        if number == 1 and text.lstrip().startswith((b"[", b"\xff\xfe", b"\xfe\xff")):
            sys.exit("the input must be JSON Lines in UTF-8: one object a line")
        try:
            value = json.loads(text)
        except ValueError:
            value = None
        fields = value if isinstance(value, dict) else {}
        ids = [given for name, given in fields.items() if name.strip().lower() == "id" and given is not None]
        # The text is edited, not written anew, so that numbers keep their digits.
        if isinstance(value, str):
            text = b'{"id":%d,"prompt":%s}' % (number, text)
        elif fields and not ids:
            text = b'{"id":%d,%s' % (number, text.lstrip()[1:])
        has_id = len(ids) == 1 and type(ids[0]) in (str, int, float)
        yield Row(text, line, None if has_id else number)


def as_error(answer: bytes, row: Row) -> bytes | None:
    """If the row failed, its error with the place that it has in the whole input."""
    result = json.loads(answer)
    if "error" not in result:
        return None
    result |= {"line": row.line} if row.number is None else {"id": row.number, "line": row.line}
    return json.dumps(result, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


def in_order(rows: Iterator[Row], workers: list[Any], chunk_size: int) -> Iterator[tuple[Row, bytes]]:
    """Keeps a few chunks with each worker, so that memory does not grow with the file."""
    pending: deque[tuple[list[Row], Any]] = deque()
    for worker in itertools.cycle(workers):
        if chunk := list(itertools.islice(rows, chunk_size)):
            # A result depends only on its row, so running one again is always safe.
            run = worker.run.options(max_task_retries=RETRIES, retry_exceptions=True)
            pending.append((chunk, run.remote([row.text for row in chunk])))
        if not pending:
            return
        if not chunk or len(pending) >= CHUNKS_PER_WORKER * len(workers):
            oldest, answers = pending.popleft()
            yield from zip(oldest, ray.get(answers), strict=True)


def main(words: list[str]) -> int:
    own = list(itertools.takewhile(lambda word: word != "--", words))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("input", type=Path)
    parser.add_argument("output", type=Path, help="must not exist")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument("--chunk", type=int, default=256, help="rows that are sent, and retried, together")
    parser.add_argument("--nextok", default="nextok", help="the program's path on the nodes")
    options = parser.parse_args(own)
    if min(options.workers, options.threads, options.chunk) < 1:
        parser.error("--workers, --threads and --chunk must be at least 1")

    command = [options.nextok, "batch", "-", "--quiet", "--threads", str(options.threads), *words[len(own) + 1 :]]
    failed = 0
    with options.input.open("rb") as lines, options.output.open("xb") as output:
        ray.init(include_dashboard=False)
        if (needed := options.workers * options.threads) > (cpus := ray.cluster_resources().get("CPU", 0)):
            print(f"waiting for {needed} CPUs, and the cluster has {cpus:.0f}: try fewer --workers", file=sys.stderr)
        actor: Any = ray.remote(num_cpus=options.threads, max_restarts=-1)(Worker)
        workers = [actor.remote(command) for _ in range(options.workers)]
        for row, answer in in_order(read_rows(lines), workers, options.chunk):
            error = as_error(answer, row)
            failed += error is not None
            output.write(error or answer)
            output.flush()
    return 3 if failed else 0


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (OSError, ray.exceptions.RayError) as why:
        sys.exit(f"error: {why}")
