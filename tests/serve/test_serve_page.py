"""The page's form, queue and results. DITFUSE_SCREENSHOTS names a folder for a picture of each state."""

# ruff: noqa: F811, RUF001

import itertools
import time

import pytest

from serve.browser import (  # noqa: F401
    browser,
    button,
    card,
    fill,
    generate,
    in_view,
    look,
    on_both_screens,
    page,
    play,
    press,
    refusal,
    unlock,
)
from serve.harness import CLIP, PROMPT, eventually, hosted, pixels

pytestmark = pytest.mark.slow
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b> &amp; 猫\n"second" line\n'
SHORT = {"num_frames": 5, "num_inference_steps": 3}
TINIEST = {**CLIP, "num_frames": 1, "num_inference_steps": 1}


def record(card):
    card.get_by_text("All settings").click()
    return dict(zip(card.locator("dt").all_text_contents(), card.locator("dd").all_text_contents(), strict=True))


def bounds(element):
    return element.bounding_box()


def double_click(page, target):
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    if page.screen == "phone":
        screen, start = page.context.new_cdp_session(page), time.time()
        touches = [("touchStart", [{"x": middle[0], "y": middle[1]}]), ("touchEnd", [])] * 2
        for number, (kind, points) in enumerate(touches):  # With their times, so that a busy machine is no slow hand.
            screen.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": points, "timestamp": start + number / 20}
            )
        return
    page.mouse.click(*middle)
    page.wait_for_timeout(600)  # A slow hand, so that the page has answered the first click.
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)


def test_a_visit_with_a_key_from_prompt_to_download(page, host):
    api = host(webui=True, api_key="sesame")
    page.goto(api.url)
    unlock(page, "wrong")
    page.get_by_text("That key is wrong").wait_for()
    look(page, "locked")
    unlock(page, "sesame")
    page.get_by_text("Nothing has been made yet").wait_for()
    look(page, "empty")
    assert page.get_by_label("Frames", exact=True).get_attribute("placeholder") == "17"
    assert page.is_hidden("[data-field=image]") and page.is_hidden("[data-field=lora]")

    job = generate(page, prompt=MARKUP, negative_prompt=MARKUP, seed=2**63 - 1, num_inference_steps=2)
    made = card(page, job)
    assert play(made).evaluate("video => video.videoWidth") == 64
    assert api.job(job)["prompt"] == api.job(job)["negative_prompt"] == MARKUP
    assert made.locator(".prompt").text_content() == record(made)["Negative prompt"] == MARKUP
    assert made.locator(".facts").text_content() == f"64 × 64 · 1.06 s · 2 steps · seed {2**63 - 1}"
    with page.expect_download() as download:
        press(made, "Download")
    assert download.value.path().read_bytes() == api.content(job)
    assert download.value.suggested_filename.endswith(f"_seed{2**63 - 1}.mp4")
    press(made, "Delete")
    assert page.text_content("#subject") == MARKUP and page.locator("img[src=x], b").count() == 0


@on_both_screens
def test_a_double_click_makes_one_job_and_loses_none(page, host):
    api = host(webui=True)
    page.goto(api.url)
    fill(page, prompt=PROMPT, **SHORT)
    double_click(page, button(page, "Generate"))
    page.locator("video").wait_for()
    api.idle()
    (older,) = api.listed()
    newer = generate(page)

    double_click(page, button(card(page, newer), "Delete"))
    look(page, "delete")
    page.keyboard.press("Enter")  # The focus starts on the answer that loses nothing.
    page.locator("#confirm").wait_for(state="hidden")
    button(card(page, newer), "Delete").focus()
    page.keyboard.down("Enter")
    page.keyboard.down("Enter")  # It is held.
    page.keyboard.up("Enter")
    assert page.is_visible("#confirm") and api.listed() == [older, newer]

    page.wait_for_timeout(600)
    double_click(page, button(page.locator("#confirm"), "Delete"))
    card(page, newer).wait_for(state="detached")
    assert api.listed() == [older] and page.locator("dialog[open]").count() == 0


@on_both_screens
def test_the_running_job_stays_in_view_and_cancel_spares_a_finished_one(page, host, gate):
    api = host(webui=True)
    page.goto(api.url)
    running = generate(page, prompt=PROMPT, num_frames=5, num_inference_steps=4)
    gate.reached()
    waiting = [api.create({**TINIEST, "prompt": f"{PROMPT} " * (1 + number)}) for number in range(13)]
    page.get_by_text("13 waiting").wait_for()
    row = page.locator(f"#{running}")
    assert in_view(row) and row.locator(".state").text_content() == "24%"
    assert page.eval_on_selector_all("#queue li", "rows => rows.map(row => row.id)") == [running, *waiting]
    look(page, "queue")

    double_click(page, button(page.locator(f"#{waiting[0]}"), "Cancel"))
    press(page, "Cancel the job")
    page.get_by_text("12 waiting").wait_for()
    press(row, "Cancel")
    gate.open()
    api.idle()
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        press(page, "Cancel the job")
    assert api.listed() == [running, *waiting[1:]]

    page.locator("#queue").wait_for(state="hidden")
    press(page, "Older")
    press(card(page, running), "Delete")
    press(page.locator("#confirm"), "Delete")
    eventually(lambda: page.locator("article").count() == 12)
    assert page.is_hidden("#empty") and page.is_hidden("#newer") and page.is_hidden("#older")


def test_cancel_stops_a_running_job_and_a_failure_says_why(page, host, gate):
    api = host(webui=True, max_disk="1KB", max_queue_size=1)
    page.goto(api.url)
    running = generate(page, prompt=PROMPT, **SHORT)
    gate.reached()
    too_large = generate(page)
    press(page, "Generate")
    assert in_view(page.get_by_text("The queue is full. Try again when a job has ended."))
    press(page.locator(f"#{running}"), "Cancel")
    press(page, "Cancel the job")
    page.locator(f"#{running}").wait_for(state="detached")
    gate.open()
    card(page, too_large).get_by_text("The result takes").wait_for()
    assert gate.steps == [0, 1, 2, 0, 1, 2, 3]
    look(page, "failed")
    press(card(page, too_large), "Delete")
    page.get_by_text("Nothing has been made yet").wait_for()


@on_both_screens
def test_a_card_has_all_that_it_takes_to_make_it_again(page, host, shelf):
    api = host(webui=True, lora_dir=shelf)
    page.goto(api.url)
    press(page, "Add a LoRA")
    page.get_by_label("LoRA", exact=True).select_option("ink")
    page.get_by_label("LoRA strength").fill("0.25")
    unusual = {"guidance_scale": 3.5, "flow_shift": 2, "negative_prompt": "blue", "scheduler": "euler", "fps": 8}
    first = generate(page, prompt=PROMPT, step_cache=0.05, output_compression=60, **SHORT, **unusual)
    page.reload()
    shown = {"Guidance": "3.5", "Flow shift": "2", "Negative prompt": "blue", "Scheduler": "euler"}
    shown |= {"Step cache": "0.05", "LoRAs": "ink at 0.25", "Seed": str(api.job(first)["seed"]), "Model": "demo"}
    assert shown.items() <= record(card(page, first)).items()
    look(page, "record")

    fill(page, sigmas="1,0.5")  # What the job did not have must go.
    press(card(page, first), "Reuse settings")
    assert in_view(page.locator("#prompt")) and in_view(page.locator("#notice"))
    look(page, "reused")
    assert api.content(generate(page)) == api.content(first)

    press(page, "Random")
    other = api.job(generate(page))
    assert other["seed"] != api.job(first)["seed"] and other["guidance_scale"] == 3.5
    press(page, "Reset settings")
    plain = api.job(generate(page, **SHORT))
    assert plain["guidance_scale"] == 2 and not plain.get("lora") and not plain.get("step_cache")


@pytest.mark.parametrize(
    ("family", "engine", "typed", "recorded"),
    [
        ("wan2.2-t2v", {"step_cache": 5}, {**SHORT, "negative_prompt": "", "step_cache": 0}, {"negative_prompt": ""}),
        ("wan2.2-t2v", {}, {"num_frames": 5, "dmd_denoising_steps": "1000,500"}, {"num_inference_steps": 2}),
        ("flux.1-dev", {}, {"sigmas": "1,0.5", "true_cfg_scale": 2, "output_format": "webp"}, {"sigmas": [1, 0.5]}),
        (
            "longlive",
            {},
            {"num_inference_steps": 1, "shot_prompts": '[wide] a cat, "asleep"\n\na dog', "shot_durations": "1, 1"},
            {"shot_prompts": ['[wide] a cat, "asleep"', "a dog"], "shot_durations": [1, 1]},
        ),
    ],
    ids=["defaults-turned-off", "timesteps", "sigmas", "shots"],
)
def test_settings_of_every_kind_can_be_reused(page, host, load, tiny, family, engine, typed, recorded):
    if family == "longlive":
        engine = {"transformer_path": tiny(family) / "longlive.pt"}
    api = host(load(family, **engine), webui=True)
    page.goto(api.url)
    first = generate(page, prompt="rain", width=32, height=32, **typed)
    assert recorded.items() <= api.job(first).items()
    page.reload()
    press(card(page, first), "Reuse settings")
    assert page.text_content("#notice") == "The job's settings are in the form."
    again = generate(page)
    assert recorded.items() <= api.job(again).items() and api.content(again) == api.content(first)


def test_the_servers_own_loras_are_shown_and_can_be_left_out(page, host, shelf):
    api = host(webui=True, lora_dir=shelf)
    page.goto(api.url)
    fill(page, prompt=PROMPT, **SHORT)
    api.ok("POST", "/v1/set_lora", {"lora_path": "ink", "strength": 0.5})
    try:
        assert page.get_by_label("LoRA strength").input_value() == "0.5"
        assert api.ended(generate(page))["lora"] == [{"name": "ink", "strength": 0.5}]
        press(page, "Remove this LoRA")
        assert api.ended(generate(page))["lora"] == []
    finally:
        api.ok("POST", "/v1/unmerge_lora_weights")


@on_both_screens
def test_several_pictures_have_a_count_a_grid_and_a_full_view(page, host, load):
    api = host(load("qwen-image"), webui=True)
    page.goto(api.url)
    size = {"width": 48, "height": 32, "num_inference_steps": 2}
    assert refusal(page, "n", prompt="rain", n=11, **size) == "Pictures must be from 1 to 10."
    assert page.locator("[name=num_frames]").count() == 0
    job = generate(page, n=10, seed=5, true_cfg_scale=2)
    made = card(page, job)
    eventually(lambda: made.locator("img").count() == 9)
    assert made.locator(".facts").text_content() == "10 pictures · 48 × 32 · 2 steps · seeds 5 to 14"
    assert min(min(box["width"], box["height"]) for box in map(bounds, made.locator("img").all())) > 75
    look(page, "grid")

    press(made, "View picture 9 of 10")
    viewer = page.locator("#viewer")
    page.keyboard.press("ArrowRight")
    viewer.get_by_text("10 of 10 · seed 14").wait_for()
    assert bounds(viewer.locator("img"))["width"] > 0.75 * page.viewport_size["width"]
    look(page, "viewer")
    with page.expect_download() as download:
        press(viewer, "Download")
    tenth = api.call("GET", f"/v1/images/{job}/content?index=9").body
    assert download.value.path().read_bytes() == tenth
    press(viewer, "Reuse settings")
    again = generate(page)
    assert api.job(again)["n"] == 1 and (pixels(api.content(again)) == pixels(tenth)).all()


@on_both_screens
def test_a_problem_is_beside_its_field_with_the_limit_in_force(page, host, shelf):
    api = host(webui=True, max_steps=30, max_frames=40, max_pixels=128 * 128, max_prompt_chars=30, lora_dir=shelf)
    page.goto(api.url)
    assert refusal(page, "prompt") == "Describe what to make."
    assert refusal(page, "prompt", prompt="猫" * 31) == "This has 31 characters; the limit is 30."
    assert page.text_content("#num_inference_steps-hint") == "from 1 to 30"
    fill(page, prompt=PROMPT)
    cases = [
        ({"num_inference_steps": 0}, "Steps must be from 1 to 30."),
        ({"num_inference_steps": 1001}, "Steps must be from 1 to 30."),
        ({"width": 70}, "Width must be a multiple of 16. Try 64 or 80."),
        ({"width": 256, "height": 128}, "256 × 128 is too large: the limit is 16,384 pixels (128 × 128)."),
        ({"num_frames": 39}, "Frames must be 1, 5, 9 … 37. Try 37."),
        ({"seed": "1.5"}, f"The seed must be a whole number from 0 to {2**63 - 1}, or empty for a random one."),
        # The server finds the rest.
        ({"guidance_scale": "<b>a_b</b>"}, "Guidance is '<b>a_b</b>'; it must be a number from 0 to 100."),
        ({"sparsity": 0.5}, "Sparsity needs Sparse attention."),
    ]
    for settings, message in cases:
        press(page, "Reset settings")
        name = next(iter(settings))
        assert refusal(page, name, **settings) == message
        assert page.evaluate("[document.activeElement.name, document.activeElement.ariaInvalid]") == [name, "true"]
    look(page, "problem")
    press(page, "Reset settings")
    press(page, "Add a LoRA")
    page.get_by_label("LoRA strength").fill("much")
    assert refusal(page, "lora") == "The strength of chalk must be a number, such as 0.8."
    assert api.listed() == [] and page.input_value("#prompt") == PROMPT


def test_the_page_follows_the_server_through_restarts(page, demo, load, tmp_path):
    folder = tmp_path / "jobs"
    with hosted(demo, folder, webui=True) as api:
        page.goto(api.url)
        video = generate(page, prompt=PROMPT, **SHORT)
        card(page, video).locator("video").wait_for()
    page.get_by_text("The server does not answer. Trying again…").wait_for()
    look(page, "offline")

    with hosted(demo, folder, webui=True, port=api.port, max_steps=7):
        page.get_by_text("from 1 to 7").wait_for()
        assert page.input_value("[name=num_frames]") == "5" and page.text_content("#connection") == ""

    with hosted(load("z-image-turbo"), folder, webui=True, port=api.port, api_key="sesame") as api:
        unlock(page, "sesame")
        page.get_by_text("The server now runs Z-Image-Turbo").wait_for()
        assert page.locator("[name=num_frames]").count() == 0 and page.input_value("[name=num_inference_steps]") == ""
        picture = generate(page, width=32, height=32, num_inference_steps=1)
        card(page, picture).locator("img").wait_for()
        assert api.job(picture)["prompt"] == PROMPT and card(page, video).is_visible()
        press(card(page, video), "Reuse settings")
        assert "It was made by demo" in (notice := page.text_content("#notice")) and "Frames" in notice
        look(page, "restarted")


@pytest.mark.parametrize("key", [None, "sesame"])
def test_whatever_fails_to_load_is_tried_again(page, host, key):
    api = host(webui=True, api_key=key)
    job = api.create(CLIP)
    for path in ("v1/models", "v1/jobs*"):
        page.route(f"**/{path}", lambda route: route.abort(), times=1)
    page.route("**/content*", lambda route: route.abort())
    page.goto(api.url)
    if key:
        unlock(page, key)
    page.get_by_text("Could not be loaded").wait_for()
    page.unroute("**/content*")
    play(card(page, job))


def test_the_keyboard_reaches_everything_in_a_real_process(page, api):
    for name in api.listed():
        api.ok("DELETE", f"/v1/videos/{name}")
    page.goto(api.url)
    unlock(page, api.key)
    prompts = ["blue triangle moving right", "green circle moving down", "red square moving left"]
    for job in [generate(page, prompt=f"a {prompt}", seed=seed) for seed, prompt in enumerate(prompts, 7)]:
        play(card(page, job))
    running, waiting = (generate(page, prompt=PROMPT, seed=seed, num_inference_steps=1000) for seed in (11, 12))
    eventually(lambda: page.locator(f"#{running} progress").evaluate("bar => bar.value") >= 3)
    look(page, "manual")

    reached = []
    for _ in itertools.takewhile(lambda _: reached.count("Delete") < 3, range(100)):
        page.keyboard.press("Tab")
        reached.append(page.evaluate("(it => (it.labels?.[0] ?? it).textContent.trim())(document.activeElement)"))
    names = ["Width", "Seed", "Add a LoRA", "More settings", "Generate", "Cancel", "All settings", "Download", "Delete"]
    assert [name for name in dict.fromkeys(reached) if name in names] == names
    for job in (waiting, running):
        press(page.locator(f"#{job}"), "Cancel")
        press(page, "Cancel the job")
    api.idle()
