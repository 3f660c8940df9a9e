"""The pages in headless Chromium, moved by the keyboard and compared with Python."""

import base64
import io
import os
import re
import shutil

import pytest

from isoflop.core import Hardware, Rate, analyze, size_model
from isoflop.core.findings import format_count
from isoflop.report import write_explorer, write_report
from tests.core.sizing import synthetic

webdriver = pytest.importorskip("selenium.webdriver")
Keys, WebDriverWait = webdriver.Keys, pytest.importorskip("selenium.webdriver.support.wait").WebDriverWait

OFFLINE = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
H100 = Hardware(Rate("h100", price=2.5), output=Rate("h100", 0.1, 2.5))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = (
        shutil.which("chromium") or shutil.which("chromium-browser"),
        shutil.which("chromedriver"),
    )
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (*OFFLINE.split(), f"--user-data-dir={tmp_path_factory.mktemp('chromium')}"):
        options.add_argument(flag)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a study with one outlier, in row 9, and one row left out."""
    rows, path = synthetic.study_rows(), tmp_path_factory.mktemp("report") / "report.html"
    rows.loc[8, "loss"] *= 1.2
    rows.loc[5, "loss"] = None
    write_report(analyze(rows, resamples=100), path)
    return path


def open_explorer(browser, tmp_path, **asked):
    write_explorer(size_model(**asked), tmp_path / "explorer.html")
    browser.get((tmp_path / "explorer.html").as_uri())


def shown(browser, column):
    return browser.execute_script(
        "return Object.fromEntries([...document.querySelectorAll(`[id^=${arguments[0]}-][data-value]`)]"
        ".map((node) => [node.id.split('-')[1], Number(node.dataset.value)]))",
        column,
    )


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
    return browser.execute_script(script, selector)


def type_in(browser, place, text):
    browser.find_element("id", f"typed-{place}").send_keys(Keys.CONTROL + "a" + Keys.NULL + text + Keys.ENTER)


def assert_shows(browser, column, answer, rel=1e-5):
    found = shown(browser, column)
    assert len(found) >= 5
    assert found == pytest.approx({name: float(answer.numbers[name]) for name in found}, rel=rel)


def view(browser, width, scheme="light"):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)


@pytest.mark.parametrize(
    "asked",
    [
        {"dollars": 250e3, "inference_tokens": 500e9, "hardware": H100},
        {"params": 7e9, "tokens": 2e12},
        {"days": 30, "gpus": 64, "max_params": 3e9, "inference_tokens": 1e11, "hardware": H100},
        {"loss": 2.1, "inference_tokens": 1e12, "unique_tokens": 300e9},
    ],
    ids=lambda asked: next(iter(asked)),
)
def test_the_explorer_answers_the_question_asked_at_any_value(browser, tmp_path, asked):
    open_explorer(browser, tmp_path, **asked)
    assert_shows(browser, "answer", size_model(**asked))
    names = next(iter(asked)), "tokens" if "tokens" in asked else "inference_tokens"
    for place in 0, 1:
        browser.find_element("id", f"slider-{place}").send_keys(Keys.RIGHT * 3)
    moved = dict(zip(names, shown(browser, "typed").values(), strict=True))
    assert all(moved[name] > asked[name] for name in names)
    assert_shows(browser, "answer", size_model(**asked | moved))
    typed = {name: 1.037 * value for name, value in moved.items()}
    for place, value in enumerate(typed.values()):
        type_in(browser, place, repr(value))
    assert_shows(browser, "answer", size_model(**asked | typed), rel=0.01)
    type_in(browser, 0, "1e90")
    assert "This page covers" in browser.find_element("id", "typed-note").text
    assert browser.get_log("browser") == []


def test_a_studys_explorer_has_the_intervals_and_warnings_of_size(browser, tmp_path):
    law = synthetic.study()
    open_explorer(browser, tmp_path, compute=3e13, law=law)
    low, high = size_model(compute=3e13, law=law).intervals["params"]
    assert texts(browser, "#reference-params-interval") == [f"{format_count(low)} to {format_count(high)}"]
    for mode, kind, compute, served in (
        ("match", "match_compute", 1e12, 1e9),
        ("budget", "compute", 1e15, 1e8),
    ):
        browser.find_element("id", f"mode-{mode}").click()
        type_in(browser, 0, f"{compute:g}")
        type_in(browser, 1, format_count(served))
        answer = size_model(**{kind: compute}, inference_tokens=served, law=law)
        assert_shows(browser, "answer", answer)
        assert shown(browser, "reference")["params"] == pytest.approx(
            size_model(compute=compute, law=law).params, 1e-5
        )
        said = [text.partition("unique_tokens")[0] for text in texts(browser, ".doubt")]
        assert said == [x.message.partition("`unique_tokens")[0] for x in answer.warnings]
    assert "outruns-corpus" in answer.warnings and texts(browser, ".doubt code") == ["unique_tokens=4e7"]


def test_every_slider_position_draws(browser, report):
    browser.get(report.as_uri())
    broken = browser.execute_script("""
        const [target, served] = document.querySelectorAll("[type=range]"), broken = [];
        for (const mode of document.getElementsByName("mode"))
          for (let i = target.max; i >= 0; i -= i > 2 ? 7 : 1)
            for (let j = served.max; j >= 0; j -= 6) {
              [mode.checked, target.value, served.value] = [true, i, j];
              for (const slider of [target, served]) slider.dispatchEvent(new Event("input"));
              if (/NaN|undefined|null|Infinity/.test(explorer.innerHTML)) broken.push([mode.value, i, j]);
            }
        return broken;
    """)
    assert broken == []
    assert browser.get_log("browser") == []


def test_on_a_dark_phone_everything_fits_and_the_runs_sort(browser, report):
    view(browser, 390, "dark")
    browser.get(report.as_uri())
    browser.execute_script("document.querySelectorAll('details').forEach((x) => (x.open = true))")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
    assert min(browser.execute_script("return [...document.images].map((image) => image.naturalWidth)")) > 0
    paper = browser.find_element("tag name", "body").value_of_css_property("background-color")
    assert max(map(int, re.findall(r"\d+", paper)[:3])) < 40
    residual = browser.find_element("xpath", "//button[text()='Residual']")
    assert residual.rect["x"] + residual.rect["width"] < 370
    assert browser.find_element("css selector", "#runs .sideways").is_displayed()
    residual.click()
    residual.click()
    assert texts(browser, ".runs tbody tr:first-child td")[:2] == ["9 outlier", "32/2/1@3e+11"]
    copy = browser.find_element("css selector", ".command button")
    copy.click()
    WebDriverWait(browser, 5, 0.02).until(lambda _: copy.text == "Copied")
    link = browser.find_element("css selector", "#plot-valleys a")
    assert link.get_attribute("download") == "valleys.svg" and link.get_attribute("href").startswith("data:")
    view(browser, 1280)


def test_a_printout_has_everything_on_few_pages(browser, report):
    pypdf = pytest.importorskip("pypdf")
    browser.get(report.as_uri())
    printed = base64.b64decode(browser.execute_cdp_cmd("Page.printToPDF", {})["data"])
    pages = [" ".join(page.extract_text().split()) for page in pypdf.PdfReader(io.BytesIO(printed)).pages]
    text = " ".join(pages)
    assert len(pages) <= 5
    ticks = texts(browser, "#valley text[text-anchor=middle]")[:-1]
    assert len(ticks) > 2 and " ".join(ticks[:-1]) in text
    assert (
        "Learning rate Seed" in text
        and "96/4/3@3e+12" in text
        and "1 row left out 96/4/3@1e+11 (row 6)" in text
    )
