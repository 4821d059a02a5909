"""The page of `explain --html`, in headless Chromium."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys

MODEL = Path(__file__).resolve().parent / "fixtures/tiny-gpt2"
MARKUP = "</script><img src=x onerror='document.title=1'><!-- &amp; 등대"
FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in FLAGS.split() + ["no-sandbox"] * is_root:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def open_page(browser, folder, *arguments):
    page = folder / "page.html"
    command = [os.environ["NEXTOK"], "explain", *arguments, "--seed", "1", "--json", "--html", page]
    lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
    browser.get(page.as_uri())
    return [json.loads(line) for line in lines]


def texts(browser, selector):
    return [element.get_property("textContent") for element in browser.find_elements("css selector", selector)]


def assert_inert(browser):
    assert browser.title == "How each token was chosen"
    assert texts(browser, "img") == []
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_clicks_and_arrows_show_a_tokens_candidates(browser, tmp_path):
    steps = open_page(browser, tmp_path, MARKUP, "--model", MODEL, "-n", "6", "--top-k", "3", "--top-p", "1")
    assert texts(browser, ".prompt") == [MARKUP]
    browser.find_elements("css selector", ".token")[2].click()
    for key, index in [(Keys.RIGHT, 3), (Keys.LEFT, 2), (Keys.LEFT * 9, 0), (Keys.RIGHT * 9, 5)]:
        ActionChains(browser).send_keys(key).perform()
        assert texts(browser, "h2")[0].startswith(f"Step {index}:")
        assert texts(browser, "td:nth-child(5)") == [""] * 3 + ["top_k"] * 7
        assert texts(browser, ".drawn td:nth-child(3)") == [f"{steps[index]['drawn']['prob']:.1%}"]
    assert_inert(browser)


def test_markup_in_the_output_stays_text(browser, tmp_path):
    open_page(browser, tmp_path, "--probs", "1,0", "--labels", f"{MARKUP},b")
    assert texts(browser, ".token") == [MARKUP]
    assert_inert(browser)


def test_the_tree_has_every_beam_and_marks_the_selected_ones_path(browser, tmp_path):
    steps = open_page(browser, tmp_path, MARKUP, "--model", MODEL, "-n", "4", "--beams", "3")
    for fate in ["kept", "dropped", "finished"]:
        assert len(texts(browser, f"g.{fate}")) == sum(way["fate"] == fate for step in steps for way in step["beams"])
    ActionChains(browser).send_keys(Keys.RIGHT * 3, Keys.DOWN).perform()
    selected = steps[3]["beams"][1]
    assert texts(browser, ".output")[0] == selected["before"] + selected["text"]
    assert len(texts(browser, "g.selected")) == 4
    assert_inert(browser)


@pytest.mark.parametrize("beams", ["1", "3"])
def test_a_phone_needs_no_sideways_scrolling(browser, tmp_path, beams):
    phone = {"width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    open_page(browser, tmp_path, "x" * 90, "--model", MODEL, "-n", "20", "--beams", beams)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
