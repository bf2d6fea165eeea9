"""The page, in headless Chromium. DITFUSE_SCREENSHOT names a file for the manual's picture."""

import os
import shutil

import pytest

from serve.harness import CLIP, DEADLINE, PROMPT, encoded, eventually
from support.backends import unavailable
from support.families import picture

pytestmark = pytest.mark.slow
QUIET = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; 猫'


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
def page(browser):
    with browser.new_context(viewport={"width": 1240, "height": 780}) as context:
        context.set_default_timeout(DEADLINE * 1000)
        page, errors, origins = context.new_page(), [], set()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("http") and origins.add(sent.url.split("/")[2]))
        yield page
        assert not errors and len(origins) == 1


def generate(page, prompt, **settings):
    """Returns the new job's card."""
    for name, value in {"prompt": prompt, **settings}.items():
        page.fill(f"[name={name}]", str(value))
    with page.expect_response(lambda response: response.request.method == "POST") as posted:
        page.click("#generate")
    return page.locator(f"#{posted.value.json().get('id')}")


def play(card):
    video = card.locator("video")
    video.evaluate("video => video.play()")
    eventually(lambda: video.evaluate("video => video.played.length && video.played.end(0) > 0.1"))
    video.evaluate("video => video.pause()")
    return video


def test_a_visit_with_a_key_from_prompt_to_gallery(page, host, gate):
    api = host(webui=True, api_key="sesame")
    page.goto(api.url)
    for key in ("wrong", "sesame"):
        page.fill("#key", key)
        page.click("text=Unlock")
        page.wait_for_selector("text=That key is wrong" if key == "wrong" else "text=Nothing has been made yet")
    assert page.get_attribute("[name=num_frames]", "placeholder") == "17" and page.is_hidden("#upload")

    generate(page, PROMPT, width=70)
    page.wait_for_selector("#problem:has-text('nearest: 64 or 80')")
    assert page.input_value("[name=prompt]") == PROMPT

    card = generate(page, PROMPT, width="")
    gate.reached()
    card.locator("text=5%").wait_for()
    assert card.locator("progress").evaluate("bar => bar.value") == 5
    card.locator("text=Cancel").click()
    card.wait_for(state="detached")
    gate.open()
    api.idle()
    assert gate.steps == [0, 1, 2] and api.listed() == []

    card = generate(page, MARKUP, seed=2**63 - 1, num_inference_steps=2)
    assert play(card).evaluate("video => video.videoWidth") == 64
    assert card.locator(".prompt").text_content() == MARKUP and card.locator("img, b").count() == 0
    assert f"seed {2**63 - 1} " in card.locator(".facts").text_content()
    with page.expect_download() as download:
        card.locator("text=Download").click()
    assert download.value.path().read_bytes() == api.content(*api.listed())
    assert download.value.suggested_filename.endswith(".mp4")

    for _ in range(12):
        api.create({**CLIP, "num_inference_steps": 1})
    page.reload()
    page.click("text=Older")
    card.locator("text=Delete").click()
    page.click("text=Newer")
    eventually(lambda: page.locator("article").count() == len(api.listed()) == 12)


def test_an_upload_gives_a_video_that_plays_with_sound(page, host, load):
    mova = load("mova")
    page.goto(host(mova, webui=True).url)
    page.wait_for_selector("#upload")
    page.set_input_files("[type=file]", {"name": "a.png", "mimeType": "image/png", "buffer": encoded(picture())})
    video = play(generate(page, "rain", width=80, num_frames=13, height=48, num_inference_steps=2))
    assert video.evaluate("video => !video.muted && video.webkitAudioDecodedByteCount > 0")


def test_a_picture_model_shows_pictures_from_random_seeds(page, host, load):
    pipeline = load("z-image")
    page.goto(host(pipeline, webui=True).url)
    cards = [generate(page, PROMPT, width=48, height=32, num_inference_steps=2) for _ in range(2)]
    for card in cards:
        assert card.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 48
    assert len({card.locator(".facts").text_content() for card in cards}) == 2
    assert page.locator("[name=num_frames]").count() == 0


def test_the_gallery_of_a_real_process_fits_the_window(page, api):
    for name in api.listed():
        api.ok("DELETE", f"/v1/videos/{name}")
    page.goto(api.url)
    page.fill("#key", api.key)
    page.click("text=Unlock")
    prompts = [
        "yellow square moving up",
        "blue triangle moving right",
        "green circle moving down",
        "red square moving left",
    ]
    for card in [generate(page, f"a {prompt}", seed=seed) for seed, prompt in enumerate(prompts, 7)]:
        play(card)
    running, waiting = (generate(page, PROMPT, seed=seed, num_inference_steps=1000) for seed in (11, 12))
    eventually(lambda: running.locator("progress").evaluate("bar => bar.value") >= 3)
    assert waiting.locator(".state").text_content() == "Waiting"
    if file := os.environ.get("DITFUSE_SCREENSHOT"):
        page.screenshot(path=file)
    for card in (waiting, running):
        card.locator("button").click()
    for width in (1240, 380):
        page.set_viewport_size({"width": width, "height": 780})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    api.idle()
