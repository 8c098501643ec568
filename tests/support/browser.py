"""Headless Chromium, driven through chromedriver's WebDriver protocol."""

import base64
import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess

import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *(["--no-sandbox"] if os.geteuid() == 0 else []),
]


class Browser:
    def __init__(self, port, binary):
        self._port = port
        self._session = "/session"
        capabilities = {
            "goog:chromeOptions": {"binary": binary, "args": FLAGS},
            "goog:loggingPrefs": {"browser": "ALL"},
        }
        self._session += (
            "/" + self.call("", capabilities={"alwaysMatch": capabilities})["sessionId"]
        )

    def call(self, path, method="POST", **body):
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)
        with contextlib.closing(connection):
            data = json.dumps(body) if method == "POST" else None
            connection.request(method, self._session + path, data)
            reply = connection.getresponse()
            value = json.load(reply)["value"]
        assert reply.status == 200, value
        return value

    def open(self, url):
        self.call("/url", url=url)

    def evaluate(self, expression):
        return self.call("/execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        """Return the text of each visible element that matches."""
        matches = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{matches}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def submit(self, selector, text):
        (element,) = self.call("/element", using="css selector", value=selector).values()
        self.call(f"/element/{element}/value", text=text + "\ue007")  # the Enter key

    def console_messages(self):
        return [entry["message"] for entry in self.call("/se/log", type="browser")]

    def screenshot(self):
        return base64.b64decode(self.call("/screenshot", "GET"))


@contextlib.contextmanager
def chromium():
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    if not binary or not shutil.which("chromedriver"):
        pytest.skip("needs chromium and chromedriver on PATH")
    command = ["chromedriver", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            ports = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            browser = Browser(int(next(filter(None, ports))[1]), binary)
            try:
                yield browser
            finally:
                browser.call("", "DELETE")
        finally:
            driver.terminate()
