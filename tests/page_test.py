"""The page of `explain --html`, in headless Chromium."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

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


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def resize(browser, width, height):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)


@pytest.fixture(autouse=True)
def desktop(browser):
    resize(browser, 1200, 800)


def can_be_seen(browser, selector):
    """Whether the first such element is in the window, with nothing over it."""
    script = """
        const target = document.querySelector(arguments[0]);
        const { left, right, top, bottom } = target.getBoundingClientRect();
        const corners = [[left + 3, top + 3], [right - 3, top + 3], [left + 3, bottom - 3]];
        return corners.every(([x, y]) => target.contains(document.elementFromPoint(x, y)));"""
    return browser.execute_script(script, selector)


def wait_for(browser, condition):
    WebDriverWait(browser, 20).until(lambda _: browser.execute_script(f"return {condition}"))


def test_clicks_and_arrows_show_a_tokens_candidates(browser, tmp_path):
    steps = open_page(browser, tmp_path, MARKUP, "--model", MODEL, "-n", "6", "--top-k", "3", "--top-p", "1")
    assert texts(browser, ".prompt") == [MARKUP]
    browser.find_elements("css selector", ".token")[2].click()
    for key, index in [(Keys.RIGHT, 3), (Keys.LEFT, 2), (Keys.LEFT * 9, 0), (Keys.RIGHT * 9, 5)]:
        press(browser, key)
        assert texts(browser, "h2")[0].startswith(f"Step {index}:")
        assert texts(browser, "td.draw")[3:] == ["cut by top_k"] * 7
        assert texts(browser, ".drawn .draw") == [f"{steps[index]['drawn']['prob']:.1%}"]
    browser.find_element("id", "back").click()
    assert texts(browser, "h2")[0].startswith("Step 4:")
    assert_inert(browser)


def test_every_step_shows_where_the_cut_fell_and_accounts_for_every_rank(browser, tmp_path):
    steps = open_page(browser, tmp_path, "lamp", "--model", MODEL, "-n", "12", "--ignore-eos", "--show", "3")
    for step in steps:
        kept = step["kept"]
        assert kept > 4
        assert texts(browser, ".last-kept .rank") == [str(kept)]
        assert texts(browser, ".cut-line ~ .cut .rank") == [str(kept + after) for after in (1, 2, 3)]
        assert texts(browser, ".rest") == [f"⋯ and {331 - kept - 3} more were cut"]
        ranks = []
        for text in texts(browser, "td.rank, .skipped"):
            numbers = [int(number) for number in re.findall(r"\d+", text)]
            ranks += range(numbers[0], numbers[-1] + 1)
        assert ranks == list(range(1, kept + 4))
        press(browser, Keys.RIGHT)


def test_a_step_without_a_cut_says_so_and_a_penalty_is_named(browser, tmp_path):
    open_page(browser, tmp_path, "--probs", ".5,.3,.1,.1", "--show", "3", "--logit-bias", "0=-0.1", "--greedy")
    assert texts(browser, ".moved") == ["↳ lowered by logit_bias"]
    open_page(browser, tmp_path, "--probs", ".5,.5,0,0", "--show", "2")
    assert texts(browser, "td.draw")[2:] == ["0.0%", "0.0%"]
    assert texts(browser, "#detail .note")[0].endswith("No token was cut.")
    open_page(browser, tmp_path, "--probs", ".5,.49,.005,.005", "--show", "2")
    assert texts(browser, ".rest, .cut-line") == ["⋯ and 2 more could be drawn, since none was cut"]


def test_the_total_adds_up_a_column_that_is_shown_and_every_word_and_sign_is_explained(browser, tmp_path):
    open_page(browser, tmp_path, "--probs", ".5,.3,.15,.05", "--temperature", "2", "--top-p", "0.75")
    assert texts(browser, "td.shaped") == ["37.9%", "29.4%", "20.8%", "12.0%"]
    assert texts(browser, "td.total") == ["37.9%", "67.3%", "88.0%", "100.0%"]
    glossary = dict(zip(texts(browser, "dt"), texts(browser, "dd"), strict=True))
    assert all(len(glossary[term]) > 20 for term in [*texts(browser, "th")[1:], "entropy", "␣", "◦", r"\xEC\x9D"])


def test_the_most_surprising_token_is_marked_and_a_button_goes_to_it(browser, tmp_path):
    steps = open_page(browser, tmp_path, "lamp", "--model", MODEL, "-n", "12", "--ignore-eos")
    rarest = min(steps, key=lambda step: step["drawn"]["model_prob"])["step"]
    classes = [token.get_attribute("class") for token in browser.find_elements("css selector", ".token")]
    assert [index for index, names in enumerate(classes) if "surprising" in names] == [rarest]
    browser.find_element("id", "jump").click()
    assert texts(browser, "h2")[0].startswith(f"Step {rarest}:")


@pytest.mark.parametrize(
    ("probs", "label"), [(".5,.5", "≥50%"), (".1,.9", "≥10%"), (".01,.99", "≥1%"), (".009,.991", "less")]
)
def test_a_probability_on_a_boundary_has_the_colour_that_the_key_gives_it(browser, tmp_path, probs, label):
    open_page(browser, tmp_path, "--probs", probs, "--logit-bias", "1=-inf")
    key = browser.find_element("xpath", f"//*[@id='legend']/span[.='{label}']")
    token = browser.find_element("css selector", ".token")
    assert token.value_of_css_property("background-color") == key.value_of_css_property("background-color")


@pytest.mark.parametrize(
    ("flags", "removed", "ending"),
    [
        (["-n", "2"], [], "--max-tokens"),
        (["-n", "9", "--stop", "ca"], ["c", "abc"], 'stop text "ca"'),
        (["-n", "9", "--stop-token-ids", "0"], ["abc"], "end token"),
        (["-n", "9", "--regex", "abcabc"], [], "constraint"),
    ],
)
def test_the_page_says_why_the_text_ended_and_strikes_out_what_was_removed(browser, tmp_path, flags, removed, ending):
    open_page(browser, tmp_path, "--probs", "abc=1,d=0", *flags)
    assert texts(browser, ".token del") == removed
    assert ending in texts(browser, "#ending")[0]


def test_tab_reaches_the_text_and_the_buttons_and_down_scrolls(browser, tmp_path):
    resize(browser, 1200, 400)
    open_page(browser, tmp_path, "lamp", "--model", MODEL, "-n", "20", "--ignore-eos")
    press(browser, Keys.TAB, Keys.RIGHT)
    assert browser.switch_to.active_element == browser.find_elements("css selector", ".token")[1]
    press(browser, Keys.DOWN * 3)
    wait_for(browser, "scrollY > 0")
    press(browser, Keys.TAB * 3, Keys.ENTER)
    assert texts(browser, "h2")[0].startswith("Step 2:")


def test_markup_in_the_output_stays_text(browser, tmp_path):
    open_page(browser, tmp_path, "--probs", "1,0", "--labels", f"{MARKUP},b")
    assert texts(browser, ".token") == [MARKUP]
    assert_inert(browser)


def test_the_tree_has_every_beam_and_marks_the_selected_ones_path(browser, tmp_path):
    resize(browser, 1200, 500)
    steps = open_page(browser, tmp_path, MARKUP, "--model", MODEL, "-n", "4", "--beams", "3")
    for fate in ["kept", "dropped", "finished"]:
        assert len(texts(browser, f"g.{fate}")) == sum(way["fate"] == fate for step in steps for way in step["beams"])
    press(browser, Keys.DOWN)
    wait_for(browser, "scrollY > 0")
    browser.find_element("id", "tree").send_keys(Keys.DOWN)
    selected = steps[3]["beams"][1]
    assert texts(browser, "#detail h2")[0].endswith(f"{selected['sum']:.2f}")
    assert texts(browser, ".output")[0] == selected["before"] + selected["text"]
    assert len(texts(browser, "g.selected")) == 4
    assert_inert(browser)


@pytest.mark.parametrize("width", [360, 1200])
def test_the_tree_opens_on_the_winner_and_numbers_its_steps(browser, tmp_path, width):
    resize(browser, width, 740)
    steps = open_page(browser, tmp_path, "lamp", "--model", MODEL, "-n", "30", "--beams", "3", "--ignore-eos")
    assert texts(browser, "g.finished.selected .mark") == ["★1"]
    assert can_be_seen(browser, "g.finished.selected rect")
    selected, result = texts(browser, ".output")
    assert selected == result
    assert texts(browser, "svg .step") == [f"step {step['step']}" for step in steps]


def test_a_beam_that_is_dropped_says_so_however_few_ways_are_shown(browser, tmp_path):
    steps = open_page(
        browser, tmp_path, "lamp", "--model", MODEL, "-n", "5", "--beams", "8", "--show", "2", "--ignore-eos"
    )
    going_on = [{way["parent"] for way in step["beams"] if way["fate"] != "dropped"} for step in steps[1:]]
    assert texts(browser, "g.dead-end .mark") == ["✕"] * sum(8 - len(parents) for parents in going_on)
    assert len(texts(browser, "svg .others")) == 5
    browser.find_element("css selector", "g.dead-end").click()
    assert "dropped at step" in texts(browser, "#detail .note")[0]


# Each word of the panel, the key and the settings that lies on more than one line.
BROKEN_WORDS = """
    const broken = [];
    for (const root of document.querySelectorAll("#panel h2, #panel table, #legend, #flags, dt")) {
      const nodes = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
      while (nodes.nextNode()) {
        for (const word of nodes.currentNode.data.matchAll(/\\S+/g)) {
          const range = new Range();
          range.setStart(nodes.currentNode, word.index);
          range.setEnd(nodes.currentNode, word.index + word[0].length);
          if (new Set([...range.getClientRects()].map((line) => line.top)).size > 1) broken.push(word[0]);
        }
      }
    }
    return broken;"""


@pytest.mark.parametrize("flags", [["--no-repeat-ngram", "1", "--xtc-probability", "1"], ["--beams", "3"]])
def test_a_phone_shows_the_key_and_whole_words_without_sideways_scrolling(browser, tmp_path, flags):
    resize(browser, 360, 740)
    open_page(browser, tmp_path, "x" * 90, "--model", MODEL, "-n", "30", "--repetition-penalty", "1.1", *flags)
    assert can_be_seen(browser, "#legend")
    for _ in range(30):
        assert browser.execute_script(BROKEN_WORDS) == []
        for box in ["document.documentElement", "document.getElementById('panel')"]:
            assert browser.execute_script(f"return {box}.scrollWidth - {box}.clientWidth") == 0
        press(browser, Keys.RIGHT)
