"""The status page in a real browser, and its counterparts in a terminal."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from kvspan.cli.chat import chat
from kvspan.cli.status import status
from kvspan.core.errors import DeploymentError
from kvspan.router.client import Client
from support.browser import chromium
from support.scripted import EOS, WAIT, deploy, ids, wait_until

KEY = "s3cret"
MARKUP = '<img src=x onerror="document.title=1"><b>[red]'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def ask(served, *arguments, key=None, **options):
    with Client(served.address, api_key=key) as client:
        return list(client.generate(*arguments, **options))


def test_the_page_follows_a_deployment(browser):
    with deploy(decode=2) as served:
        origin = f"http://127.0.0.1:{served.http_port}/"
        browser.open(origin)
        wait_until(lambda: browser.texts("#idle"))
        assert browser.texts(".worker h3") == ["prefill-0ready", "decode-0ready", "decode-1ready"]
        assert browser.texts(".libraries .bad")[2] == "cublas at 1 of 2 shapes"
        tooltip = browser.evaluate("document.querySelector('.libraries .bad').title")
        assert tooltip.endswith("\nmatmul 8 x 64: raises (<b>Error</b>)")
        assert browser.texts(".ranks")[2] == "rank 0 on node-1 · pid 101 · 256 B/token"
        assert browser.texts(".layout")[2] == "tp 1 · pp 1 · dcp 1 · fp8 cache in blocks of 16"

        for worker in served.decodes:
            worker.script = [7, 8, EOS]
            worker.cached_tokens = 10
        ask(served, [5] * 40, request_id=MARKUP)
        wait_until(lambda: browser.texts("#requests .completed"))
        row = browser.texts("#requests td")
        assert row[:5] == [MARKUP, "prefill-0 → decode-0", "40", "10", "3"]
        assert "25%" in browser.texts(".figure strong")
        assert "4.0 KiB in all" in browser.texts(".figure.transfer")[0]
        parts = "[...document.querySelectorAll('#requests i')]"
        widths = dict(
            browser.evaluate(f"{parts}.map(i => [i.className, parseFloat(i.style.width)])")
        )
        assert list(widths) == ["queue", "prefill", "transfer", "decode"]
        assert widths["prefill"] / widths["transfer"] == pytest.approx(4, rel=1e-3)

        for worker in served.decodes:
            worker.script = [7]
        with served.client.generate([5]) as stream:
            next(stream)
            served.kill(served.prefills[0])
            wait_until(lambda: browser.texts(".badge.dead") and browser.texts("#requests .running"))
            assert any(
                text.startswith("full 30 layers12.0 KiB") for text in browser.texts(".group")
            )
            assert "store 1.0 KiB of 4.0 KiB48 tokens hit · 512 B evicted" in browser.texts(".tier")

        assert browser.evaluate("document.querySelectorAll('img, b').length") == 0
        fetched = browser.evaluate("performance.getEntriesByType('resource').map(e => e.name)")
        assert set(fetched) == {origin + name for name in ("status", "status.css", "status.js")}
        assert browser.console_messages() == []
    wait_until(lambda: browser.texts("#health") == ["out of reach"])


def test_the_page_asks_for_the_key(browser):
    with deploy(api_key=KEY) as served:
        browser.open(f"http://127.0.0.1:{served.http_port}/")
        wait_until(lambda: browser.texts("#unlock"))
        assert browser.texts("#model, .worker") == [""]
        browser.submit("#key", "wrong")
        wait_until(lambda: browser.texts("#refused"))
        browser.submit("#key", KEY)
        wait_until(lambda: len(browser.texts(".worker")) == 2)
        assert not browser.texts("#unlock")


def run(command, served, *arguments, **options):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, ["--address", served.address, *arguments], **options)


def test_status_in_a_terminal():
    with deploy(attach=False, api_key=KEY) as served:
        refused = run(status, served).exception
        assert isinstance(refused, DeploymentError) and "--api-key" in str(refused)
        early = run(status, served, "--api-key", KEY)
        assert early.exit_code == 1 and "still starting" in early.output

        served.attach()
        served.decode.script = [7, EOS]
        served.decode.cached_tokens = 10
        ask(served, [5] * 40, key=KEY, request_id="[red]\x1b[2J")
        shown = run(status, served, env={"KVSPAN_API_KEY": KEY})
        assert shown.exit_code == 0
        assert "hit rate 25% of 40 prompt tokens; transferred 4.0 KiB" in shown.output
        assert "[red]\ufffd[2J" in shown.output and "\x1b" not in shown.output
        assert "prefill-0  ready" in shown.output


def test_chat_keeps_the_conversation_until_new():
    with deploy() as served:
        served.decode.script = [*ids("Blue."), EOS]
        result = run(chat, served, "--system", "Be brief", input="Sky?\n\nSea?\n/new\nSky?\n")
        assert result.stdout == "Blue.\n" * 3
        assert result.stderr.count("[prefill-0 -> decode-0, 0 of") == 3
        first, second, third = (served.decode.submitted().prompt.tokens for _ in range(3))
        assert second[: len(first) + 3] == first + served.decode.script
        assert third == first

        refused = run(chat, served, "Sky?", "--max-tokens", "-1").exception
        assert isinstance(refused, DeploymentError) and "max_tokens" in str(refused)


def test_ctrl_c_stops_an_answer_and_the_chat_goes_on():
    master, terminal = pty.openpty()
    shown = bytearray()

    def expect(text):
        while text not in shown:
            assert select.select([master], [], [], WAIT)[0], shown
            shown.extend(os.read(master, 4096))

    with deploy() as served:
        served.decode.script = ids("on\x1b and on")
        command = [sys.executable, "-m", "kvspan", "chat", "--address", served.address]
        process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
        try:
            expect(b"> ")
            os.write(master, b"Go\n")
            expect("on\ufffd and on".encode())
            shown.clear()
            process.send_signal(signal.SIGINT)
            assert served.decode.aborted() == served.decode.submitted().id
            expect(b"> ")
            os.write(master, b"\x04")
            assert process.wait(WAIT) == 0
        finally:
            process.kill()
            os.close(master)
            os.close(terminal)
