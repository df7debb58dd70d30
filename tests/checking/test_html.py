"""The HTML report, as a browser sees it."""

import os
import shutil
import subprocess
from collections import Counter
from html.parser import HTMLParser

import onnx
import pytest

import bridge
from tests.commands.test_verify import network

HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=2</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.attributes = Counter(), "", set()
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    models = [network(folder, fault)[0] for fault in (None, "weights")]
    for path in models:
        onnx.save(onnx.compose.add_prefix(onnx.load(path), HOSTILE), path)
    assert not bridge.verify(*models, report=folder / "report.html").passed
    return folder / "report.html"


def assert_complete(page):
    assert "the outputs differ" in page.text
    assert f"it first goes wrong at QuantizeLinear '{HOSTILE}" in page.text
    assert page.tags["svg"] == 4 and page.tags["circle"] >= 5
    assert not page.tags.keys() & {"img", "script", "link"} and not page.attributes & {"src", "href", "onerror"}


def test_the_page_stands_alone_and_names_stay_text(page):
    assert_complete(Page(page.read_text("utf-8")))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_a_browser_reads_it_the_same(page, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}", page.as_uri()]
    shown = subprocess.run(command, capture_output=True, check=True, timeout=120, encoding="utf-8").stdout
    assert "<title>bridge: the outputs differ</title>" in shown
    assert_complete(Page(shown))
