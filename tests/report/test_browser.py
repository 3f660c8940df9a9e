"""The pages in headless Chromium, moved by the keyboard and compared with Python."""

import os
import shutil

import pytest

from isoflop.core import size_model
from isoflop.core.quantities import format_count
from isoflop.report import write_explorer, write_report
from tests.core.sizing import synthetic

webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys

OFFLINE = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
SHOWN = ("params", "tokens", "tokens_per_param", "loss", "train_flops", "inference_flops")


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
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(synthetic.study(), path)
    return path


def values(browser):
    return browser.execute_script(
        "return Object.fromEntries([...document.querySelectorAll('[data-value]')]"
        ".map((node) => [node.id, Number(node.dataset.value)]))"
    )


def marker(browser, name):
    box = browser.find_element("id", f"{name}-marker").rect
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def check_against_python(browser, **asked):
    for mode, kind in (("match", "match_compute"), ("budget", "compute")):
        browser.find_element("id", f"mode-{mode}").click()
        for along_compute, along_served in ((0, 0), (14, 4), (25, 11)):
            browser.find_element("id", "compute").send_keys(Keys.HOME + Keys.RIGHT * along_compute)
            browser.find_element("id", "served").send_keys(Keys.HOME + Keys.RIGHT * along_served)
            shown = values(browser)
            compute, served = shown["compute-value"], shown["served-value"]
            trained = size_model(compute=compute, **asked)
            serving = size_model(**{kind: compute}, inference_tokens=served, **asked)
            for name in SHOWN:
                assert shown[f"serving-{name}"] == pytest.approx(serving.numbers[name], rel=1e-5)
            for name in SHOWN[:-1]:
                assert shown[f"trained-{name}"] == pytest.approx(trained.numbers[name], rel=1e-5)
            assert browser.find_element("id", "serving-params").text == format_count(serving.params)
            if served:
                assert marker(browser, "serving")[0] < marker(browser, "trained")[0]
            else:
                assert marker(browser, "serving") == pytest.approx(marker(browser, "trained"), abs=0.6)
    assert browser.get_log("browser") == []


def test_a_studys_explorer_agrees_with_python(browser, report):
    browser.get(report.as_uri())
    low, high = size_model(compute=3e13, law=synthetic.study()).intervals["params"]
    assert (
        browser.find_element("id", "interval-params").text == f"{format_count(low)} to {format_count(high)}"
    )
    check_against_python(browser, law=synthetic.study())


@pytest.mark.parametrize("asked", [{"law": "chinchilla"}, {"unique_tokens": 25e9}])
def test_a_presets_explorer_opens_at_the_question_asked(browser, tmp_path, asked):
    answer = size_model(compute=5.76e22, inference_tokens=1.4e12, **asked)
    write_explorer(answer, tmp_path / "explorer.html")
    browser.get((tmp_path / "explorer.html").as_uri())
    assert values(browser)["serving-params"] == pytest.approx(answer.params, rel=1e-5)
    check_against_python(browser, **asked)


def test_every_slider_position_draws(browser, report):
    browser.get(report.as_uri())
    broken = browser.execute_script("""
        const { compute, served, explorer } = window;  // elements, by their ids
        const broken = [];
        for (const mode of document.getElementsByName("mode"))
          for (let i = compute.max; i >= 0; i -= i > 4 ? 4 : 1)
            for (let j = served.max; j >= 0; j -= 3) {
              [mode.checked, compute.value, served.value] = [true, i, j];
              explorer.dispatchEvent(new Event("input"));
              if (/NaN|undefined|null|Infinity/.test(explorer.innerHTML)) broken.push([mode.value, i, j]);
            }
        return broken;
    """)
    assert broken == []
    assert browser.get_log("browser") == []


@pytest.mark.parametrize("width", [360, 1280])
def test_the_report_fits_its_window_and_its_plots_load(browser, report, width):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(report.as_uri())
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert min(browser.execute_script("return [...document.images].map((image) => image.naturalWidth)")) > 0
