"""The page in headless Chromium: fixtures for a laptop and a phone, and what a visitor does."""

import os
import re
import shutil
from pathlib import Path

import pytest

from serve.harness import DEADLINE, encoded, eventually
from support.backends import unavailable

QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
SCREENS = {
    "laptop": {"viewport": {"width": 1536, "height": 730}},
    "phone": {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True},
}
on_both_screens = pytest.mark.parametrize("page", SCREENS, indirect=True)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("Chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=QUIET.split()) as it,
    ):
        yield it


@pytest.fixture
def page(browser, request):
    screen = getattr(request, "param", "laptop")
    with browser.new_context(**SCREENS[screen]) as context:
        context.set_default_timeout(DEADLINE * 1000)
        page, errors, origins = context.new_page(), [], set()
        page.screen = screen
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("http") and origins.add(sent.url.split("/")[2]))
        yield page
        assert not errors and len(origins) == 1


def look(page, state):
    """Checks that nothing is wider than the screen, and that every control has a name."""
    if folder := os.environ.get("DITFUSE_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{state}-{page.screen}.png"))
    widest = "Math.max(...[...document.querySelectorAll('html, dialog, #fields')].map(it => it.scrollWidth))"
    assert page.evaluate(widest) <= page.viewport_size["width"]
    tree = page.locator("body").aria_snapshot()
    assert not re.findall(r"- (?:button|textbox|combobox|slider|radio|progressbar)(?! \").*", tree)


def in_view(element):
    """Whether a finger would find it at its top and at its bottom, with no scrolling."""
    return element.evaluate(
        """element => {
            const box = element.getBoundingClientRect();
            const found = y => element.contains(document.elementFromPoint(box.x + box.width / 2, y));
            return found(box.top + 2) && found(box.bottom - 2);
        }"""
    )


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def press(within, name):
    """With the keyboard, since the page takes two quick clicks in one place for a double click."""
    button(within, name).press("Enter")


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def fill(page, **settings):
    for name, value in settings.items():
        control = page.locator(f"[name={name}]")
        control.evaluate("control => control.closest('details')?.setAttribute('open', '')")
        if control.evaluate("control => control.matches('select')"):
            control.select_option(value)
        else:
            control.fill(str(value))


def generate(page, **settings):
    """Returns the new job's id."""
    fill(page, **settings)
    with page.expect_response(lambda response: response.request.method == "POST") as posted:
        page.press("#prompt", "Control+Enter")
    assert posted.value.ok, posted.value.text()
    button(page, "Generate").wait_for()
    return posted.value.json()["id"]


def problem(page, field):
    """The message beside a field, which must be in view."""
    message = page.locator(f"[data-field={field}] .error")
    assert in_view(message)
    return message.text_content()


def refusal(page, field, **settings):
    fill(page, **settings)
    press(page, "Generate")
    return problem(page, field)


def card(page, job):
    return page.locator(f"article#{job}")


def upload(page, field, **files):
    """Each is a picture, or a file's type and bytes."""
    typed = {name: file if isinstance(file, tuple) else ("image/png", encoded(file)) for name, file in files.items()}
    chosen = [{"name": name, "mimeType": kind, "buffer": data} for name, (kind, data) in typed.items()]
    page.locator(f"[data-field={field}]").wait_for()
    page.set_input_files(f"[data-field={field}] [type=file]", chosen)


def play(card):
    video = card.locator("video")
    video.evaluate("video => video.play()")
    eventually(lambda: video.evaluate("video => video.played.length && video.played.end(0) > 0.1"))
    video.evaluate("video => video.pause()")
    return video
