"""Compares ways of decoding with human text, in the manner of Holtzman et al. (2020), and prints a Markdown table.

Each long paragraph of the text gives a prompt, which is its first words, and a human continuation.
"""

import argparse
import json
import math
import subprocess
from pathlib import Path
from typing import Any

PROMPT_WORDS, NEW_WORDS, NEW_TOKENS = 30, 80, 160
PURE = "--temperature 1 --top-p 1"
METHODS = {
    "Greedy": "--greedy",
    "Greedy, DRY 0.8": "--greedy --dry-multiplier 0.8",
    "4 beams": "--beams 4",
    "Pure sampling": PURE,
    "Top-k 40": f"{PURE} --top-k 40",
    "Top-p 0.95": "--temperature 1 --top-p 0.95",
    "Min-p 0.05": f"{PURE} --min-p 0.05",
    "Top-n-sigma 1": f"{PURE} --top-n-sigma 1",
    "Typical 0.95": f"{PURE} --typical-p 0.95",
    "Typical 0.2": f"{PURE} --typical-p 0.2",
    "Min-p 0.05, XTC 0.5": f"{PURE} --min-p 0.05 --xtc-probability 0.5",
    "Temperature 0.8, top-p 0.95 (default)": "",
    "The default, DRY 0.8": "--dry-multiplier 0.8",
}

Json = dict[str, Any]


def run(command: list[str], rows: list[Json]) -> list[Json]:
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    done = subprocess.run([*command, "--quiet"], input=lines, stdout=subprocess.PIPE, encoding="utf-8", check=True)
    return [json.loads(line) for line in done.stdout.split("\n") if line]


def first_words(text: str) -> str:
    """Every continuation is cut to one length, since the measures depend on it."""
    return " ".join(text.split(" ")[: NEW_WORDS + 1])


def ngrams(text: str, size: int) -> list[tuple[str, ...]]:
    words = text.split()
    return [tuple(words[at : at + size]) for at in range(len(words) - size + 1)]


def table_row(nextok: str, name: str, prompts: list[str], texts: list[str]) -> str:
    pairs = [{"prompt": prompt, "continuation": text} for prompt, text in zip(prompts, texts, strict=True)]
    scores = run([nextok, "score", "--pairs", "-"], pairs)
    perplexity = math.exp(-sum(score["logprob"] for score in scores) / sum(score["tokens"] for score in scores))
    runs = [ngrams(text, 4) for text in texts]
    repeated = 1 - sum(len(set(own)) for own in runs) / sum(len(own) for own in runs)
    bigrams = [bigram for text in texts for bigram in ngrams(text, 2)]
    return f"| {name} | {perplexity:.1f} | {repeated:.1%} | {len(set(bigrams)) / len(bigrams):.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="prose, with one paragraph a line")
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--nextok", default="nextok")
    arguments = parser.parse_args()

    paragraphs = [line.split() for line in arguments.text.read_text(encoding="utf-8-sig").splitlines()]
    long = [words for words in paragraphs if len(words) >= PROMPT_WORDS + NEW_WORDS]
    if len(long) < arguments.prompts or arguments.prompts < 1:
        parser.error(f"the text has {len(long)} paragraphs that are long enough; give --prompts from 1 to that")
    chosen = long[:: len(long) // arguments.prompts][: arguments.prompts]
    prompts = [" ".join(words[:PROMPT_WORDS]) for words in chosen]

    print("| Method | Perplexity | Repeated 4-grams | Distinct 2-grams |\n|---|--:|--:|--:|")
    human = [first_words(" " + " ".join(words[PROMPT_WORDS:])) for words in chosen]
    print(table_row(arguments.nextok, "Human", prompts, human), flush=True)
    for name, flags in METHODS.items():
        lengths = f"--min-tokens {NEW_TOKENS} --max-tokens {NEW_TOKENS}"
        results = run([arguments.nextok, "batch", "-", *f"{flags} {lengths}".split()], [{"prompt": p} for p in prompts])
        texts = [first_words(result["choices"][0]["text"]) for result in results]
        print(table_row(arguments.nextok, name, prompts, texts), flush=True)


if __name__ == "__main__":
    main()
