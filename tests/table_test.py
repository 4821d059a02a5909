"""`batch --table` between a spreadsheet and pandas, with GPT-2."""

import json
import math
import os
import subprocess
import xml.etree.ElementTree as ET

import pandas as pd
import pytest

NEXTOK = os.environ["NEXTOK"]
# LibreOffice's options for CSV: the separators' codes, the quote's, and UTF-8.
SEMICOLONS = "59,34,76"
ANY_SEPARATOR = "44/59/9,34,76"
TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
TEMPLATE = "Review of a {{ product }}: {{ review }}\nSentiment (positive or negative):"
REVIEWS = [
    {"product": "kettle", "review": 'Boils fast, looks "great"; I love it.', "change": -1.5},
    {"product": "café grinder", "review": "Broke in a week.\nNever again.", "change": 2},
]
FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1)", '=HYPERLINK("a")', "a,=1+1", "a;=1+1", "a\t=1+1", "a\n=1+1"]


def nextok(folder, *arguments):
    ran = subprocess.run([NEXTOK, *arguments], cwd=folder, check=True, capture_output=True, text=True)
    return [json.loads(line) for line in ran.stdout.split("\n") if line]


def convert(path, options, form):
    """Opens a CSV file in LibreOffice, and saves it in another form."""
    profile, saved = path.parent / "profile", path.parent / "saved"
    command = ["soffice", f"-env:UserInstallation={profile.as_uri()}", "--headless", f"--infilter=CSV:{options}"]
    subprocess.run([*command, "--convert-to", form, "--outdir", saved, path], check=True, capture_output=True)
    return saved / path.with_suffix("." + form.split(":")[0]).name


def cells(path, options):
    return list(ET.parse(convert(path, options, "fods")).iter(TABLE + "table-cell"))


def test_a_spreadsheets_file_gets_the_probabilities_that_score_gives(tmp_path, real_model):
    model = real_model("gpt2")
    pd.DataFrame(REVIEWS).to_csv(tmp_path / "reviews.csv", index=False)
    saved = convert(tmp_path / "reviews.csv", "44,34,76", f"csv:Text - txt - csv (StarCalc):{SEMICOLONS}")
    labelling = ["--template", TEMPLATE, "--labels", "positive,negative"]
    results = nextok(tmp_path, "batch", saved, "-m", model, *labelling, "--table", "labelled.csv")

    table = pd.read_csv(tmp_path / "labelled.csv", sep=";")
    assert list(table.columns) == [*REVIEWS[0], "label", "confidence", "positive", "negative", "error"]
    assert table[list(REVIEWS[0])].to_dict("records") == REVIEWS
    spellings = [
        space + word for label in ["positive", "negative"] for word in [label, label.title()] for space in ["", " "]
    ]
    for result, (_, row) in zip(results, table.iterrows(), strict=True):
        pairs = [json.dumps({"prompt": result["prompt"], "continuation": spelling}) for spelling in spellings]
        (tmp_path / "pairs.jsonl").write_text("\n".join(pairs))
        odds = [math.exp(pair["logprob"]) for pair in nextok(tmp_path, "score", "-m", model, "--pairs", "pairs.jsonl")]
        assert row["positive"] == pytest.approx(sum(odds[:4]) / sum(odds), rel=1e-12)
        assert row["confidence"] == row[row["label"]] == max(row["positive"], row["negative"])


@pytest.mark.parametrize("separator", [",", ";"])
def test_libreoffice_evaluates_no_cell(tmp_path, real_model, separator):
    rows = pd.DataFrame({"prompt": "a", "=1+1": FORMULAS, "number": -1.5})
    rows.to_csv(tmp_path / "in.csv", sep=separator, index=False)
    nextok(tmp_path, "batch", "in.csv", "-m", real_model("gpt2"), "--regex", r"=2\*3", "--table", "out.csv")

    assert any(TABLE + "formula" in cell.attrib for cell in cells(tmp_path / "in.csv", ANY_SEPARATOR))
    opened = cells(tmp_path / "out.csv", ANY_SEPARATOR)
    assert not any(TABLE + "formula" in cell.attrib for cell in opened)
    assert [cell.get(OFFICE + "value") for cell in opened if OFFICE + "value" in cell.attrib] == ["-1.5"] * len(rows)
