"""What the page uploads, as the pipeline receives it: images, masks, last frames and earlier results."""

# ruff: noqa: F811, RUF001

import io

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from serve.browser import (  # noqa: F401
    browser,
    button,
    card,
    fill,
    generate,
    look,
    on_both_screens,
    page,
    play,
    press,
    problem,
    refusal,
    upload,
)
from serve.harness import PROMPT, encoded, eventually
from support.families import picture

pytestmark = pytest.mark.slow
SMALL = {"prompt": "rain", "width": 48, "height": 32, "num_inference_steps": 2}
CORNERS = [[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (255, 255, 0)]]


@pytest.fixture
def visit(page, host, load):
    """Opens the page of a tiny model. Its server's `received` gives the request of a job that has just been sent."""

    def visit(name, **options):
        pipeline, requests = load(name), []
        run = pipeline.run
        pipeline.run = lambda request, **more: requests.append(request) or run(request, **more)
        api = host(pipeline, webui=True, **options)
        api.received = lambda job: api.content(job) and requests[-1]
        page.goto(api.url)
        return api

    return visit


def names(page, expected):
    eventually(lambda: page.locator("[data-field=image] .name").all_text_contents() == expected)


def quartered(width, height):
    return Image.fromarray(np.array(CORNERS, np.uint8)).resize((width, height), Image.Resampling.NEAREST)


def turned(upright, kind):
    """As a phone stores a photo: on its side, with a tag that says so."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(file := io.BytesIO(), kind, exif=exif)
    return f"image/{kind.lower()}", file.getvalue()


def drag(page, *points):
    """Over the painter's image, in shares of its sides, with the mouse or a finger."""
    box = page.locator("#easel").bounding_box()
    places = [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in points]
    if page.screen == "phone":
        screen = page.context.new_cdp_session(page)
        for number, place in enumerate(places):
            screen.send(
                "Input.dispatchTouchEvent", {"type": "touchMove" if number else "touchStart", "touchPoints": [place]}
            )
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return
    page.mouse.move(**places[0])
    page.mouse.down()
    for place in places[1:]:
        page.mouse.move(**place)
    page.mouse.up()


def open_painter(page, name="Paint a mask"):
    press(page, name)
    page.locator("#painter").wait_for()


def finish_painting(page):
    press(page, "Done")
    button(page, "Edit the mask").wait_for()


def redrawn(mask, *points):
    return [mask.getpixel((int(x * mask.width), int(y * mask.height))) >= 128 for x, y in points]


@on_both_screens
def test_references_arrive_in_the_order_shown(page, visit):
    api = visit("qwen-image-edit-2509")
    assert refusal(page, "image", **SMALL) == "Add an image to edit."
    look(page, "no-image")
    odd = "<b>a photo with a very long name, from last summer's holiday</b>.png"
    files = {"a": picture(80, 48), odd: quartered(50, 70), "c": picture(33, 45)}
    upload(page, "image", **files, notes=("image/png", b"plain text"))
    assert problem(page, "image") == "“notes” is not an image that this browser can read."
    press(page, "Move c up")
    page.keyboard.press("Enter")  # The focus has moved with it.
    names(page, ["1. c", "2. a", f"3. {odd}"])
    look(page, "references")
    press(page, "Remove a")
    job = generate(page, reference_area=4096)
    assert [image.tobytes() for image in api.received(job).images] == [files["c"].tobytes(), files[odd].tobytes()]

    press(card(page, job), "View the picture")
    press(page, "Add as another image")
    seed = api.job(job)["seed"]
    names(page, ["1. c", f"2. {odd}", f"3. Result of seed {seed}"])
    press(card(page, job), "Use as image")
    names(page, [f"1. Result of seed {seed}", f"2. {odd}", f"3. Result of seed {seed}"])
    result = Image.open(io.BytesIO(api.content(job))).tobytes()
    assert [image.tobytes() == result for image in api.received(generate(page)).images] == [True, False, True]

    press(card(page, job), "Reuse settings")
    assert api.content(generate(page)) == api.content(job)
    page.reload()
    press(card(page, job), "Reuse settings")
    assert "It also had 2 images, which the server does not keep" in page.text_content("#notice")
    most = api.ok("GET", "/v1/models")["data"][0]["max_images"]
    upload(page, "image", **{str(number): picture() for number in range(most + 1)})
    assert problem(page, "image") == f"This model takes {most} images. Left out: “{most}”."


@on_both_screens
def test_a_painted_mask_lies_where_it_was_painted_on_a_phones_photo(page, visit):
    api = visit("z-image-turbo")
    upload(page, "image", photo=turned(quartered(300, 400), "JPEG"))
    open_painter(page)
    drag(page, (0.1, 0.2), (0.5, 0.2), (0.9, 0.2))
    drag(page, (0.2, 0.8))
    drag(page, (0.8, 0.8))
    press(page, "Undo")
    page.get_by_label("Eraser").check()
    drag(page, (0.7, 0.1), (0.7, 0.3))
    look(page, "painter")
    finish_painting(page)
    look(page, "masked")
    job = generate(page, prompt="rain", strength=0.9, num_inference_steps=2)
    request = api.received(job)
    assert request.mask.size == request.images[0].size == (300, 400) and request.options.strength == 0.9
    assert request.images[0].getpixel((75, 100)) == pytest.approx(CORNERS[0][0], abs=3)
    points = [(0.3, 0.2), (0.2, 0.8), (0.7, 0.2), (0.8, 0.8), (0.3, 0.3)]
    assert redrawn(request.mask, *points) == [True, True, False, False, False]

    open_painter(page, "Edit the mask")
    press(page, "Clear")
    press(page, "Discard")
    open_painter(page, "Edit the mask")
    press(page, "Invert")
    page.keyboard.press("Escape")
    page.locator("#painter").wait_for(state="hidden")
    assert redrawn(api.received(generate(page, **SMALL)).mask, *points) == [False, False, True, True, True]
    press(card(page, job), "Use as image")
    button(page, "Paint a mask").wait_for()
    assert api.received(generate(page)).mask is None


def test_nothing_is_lost_before_a_dialog_tells_that_it_has_closed(page, visit):
    """It tells a frame late. One script does both things, so that no frame lies between them."""
    api = visit("z-image-turbo")
    upload(page, "image", photo=picture())
    fill(page, **SMALL)
    open_painter(page)
    page.evaluate("document.querySelector('#painter').close(''); document.querySelector('#paint').click()")
    press(page, "Invert")
    with page.expect_response(lambda response: response.request.method == "POST") as posted:
        page.evaluate("document.querySelector('#painter').close('done'); document.forms.order.requestSubmit()")
    mask = api.received(posted.value.json()["id"]).mask
    assert mask and redrawn(mask, (0.5, 0.5)) == [True]

    reopened = """async () => {
        const { showDialog } = await import(document.querySelector("script[src]").src.replace("page.js", "dom.js"));
        const dialog = document.querySelector("#confirm");
        showDialog(dialog);
        dialog.close("");
        const answer = showDialog(dialog);
        await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
        dialog.close("yes");
        return answer;
    }"""
    assert page.evaluate(reopened) == "yes"


def test_masks_from_files_and_from_the_keyboard(page, visit):
    api = visit("flux.2-klein")
    upload(page, "image", first=picture(96, 64), second=picture())
    names(page, ["1. first", "2. second"])
    upload(page, "mask", square=Image.new("L", (64, 64), 255))
    assert problem(page, "mask") == "“square” is 64 × 64. It must have the shape of the first image, 96 × 64."
    upload(page, "mask", black=Image.new("L", (96, 64)))
    page.get_by_text("Nothing in “black” is white or transparent").wait_for()

    holed = Image.new("RGBA", (48, 32), "white")
    holed.paste((0, 0, 0, 0), (0, 0, 24, 16))
    upload(page, "mask", holed=holed)
    button(page, "Edit the mask").wait_for()
    points = [(0.2, 0.2), (0.56, 0.5), (0.8, 0.8)]
    assert redrawn(api.received(generate(page, **SMALL, reference_area=4096)).mask, *points) == [True, False, False]

    open_painter(page, "Edit the mask")
    page.keyboard.down("Shift")
    for _ in range(5):
        page.keyboard.press("ArrowRight")
    page.keyboard.up("Shift")
    press(page, "Done")
    assert redrawn(api.received(generate(page)).mask, *points) == [True, True, False]

    press(page, "Move first down")
    assert api.received(generate(page)).mask is None
    press(page, "Move first up")
    press(page, "Remove the mask")
    assert api.received(generate(page)).mask is None


def test_files_that_the_server_would_see_otherwise_or_refuse(page, visit):
    api = visit("z-image-turbo", max_image_pixels=600 * 800, max_body_mib=1)
    for kind in ("WEBP", "PNG"):  # Chromium reads the tag of one and not of the other, and the server reads both.
        upload(page, "image", **{kind: turned(quartered(64, 64), kind)})
        names(page, [kind])
        open_painter(page)
        drag(page, (0.25, 0.25))
        shown = Image.open(io.BytesIO(page.locator("#easel").screenshot())).convert("RGB")
        finish_painting(page)
        request = api.received(generate(page, **SMALL))
        seen = shown.getpixel((shown.width * 3 // 4, shown.height * 3 // 4))
        assert request.images[0].getpixel((48, 48)) == pytest.approx(seen, abs=8)
        assert redrawn(request.mask, (0.25, 0.25)) == [True]

    upload(page, "image", large=turned(quartered(1200, 1600), "JPEG"))
    page.get_by_text("600 × 800, shrunk to this server's limit").wait_for()
    assert api.received(generate(page)).images[0].getpixel((450, 200)) == pytest.approx(CORNERS[0][1], abs=8)
    upload(page, "image", bitmap=("image/bmp", encoded(picture(), "BMP")))
    names(page, ["bitmap"])
    assert api.received(generate(page)).images[0].tobytes() == picture().tobytes()
    upload(page, "image", heavy=picture(800, 600))
    names(page, ["heavy"])
    assert refusal(page, "image") == "The uploads come to 1.4 MiB; this server's limit is 1 MiB."


@on_both_screens
def test_a_video_between_two_frames_and_one_that_goes_on_from_it(page, visit):
    api = visit("wan2.2-i2v")
    assert refusal(page, "image", **SMALL, num_frames=5) == "Choose the image that the video starts from."
    look(page, "no-frame")
    first, last = picture(), quartered(80, 48)
    upload(page, "image", first=first)
    upload(page, "last_frame", last=last)
    eventually(lambda: page.locator(".uploads li").count() == 2)
    job = generate(page, output_compression=100)
    assert [image.tobytes() for image in api.received(job).images] == [first.tobytes(), last.tobytes()]
    assert page.is_hidden("[data-field=mask]")

    press(page, "Remove last")
    press(card(page, job), "Use last frame")
    names(page, [f"Last frame of seed {api.job(job)['seed']}"])
    look(page, "frames")
    (start,) = api.received(generate(page)).images
    with av.open(io.BytesIO(api.content(job))) as video:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)], float)
    *others, final = np.abs((frames - np.asarray(start)) @ [0.2126, 0.7152, 0.0722]).mean((1, 2))
    assert final < 3 and min(others) > 10


def test_a_dropped_or_pasted_image_gives_a_video_with_sound(page, visit):
    visit("mova")
    page.locator("#prompt").wait_for()
    give = """([name, bytes]) => {
        const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(bytes)], name, {type: "image/png"}));
        const options = {bubbles: true, dataTransfer: data, clipboardData: data};
        document.body.dispatchEvent(new (name === "drop" ? DragEvent : ClipboardEvent)(name, options));
    }"""
    for way in ("drop", "paste"):
        page.evaluate(give, [way, list(encoded(picture()))])
        names(page, [way])
    job = generate(page, prompt=PROMPT, width=80, num_frames=13, height=48, num_inference_steps=2)
    assert play(card(page, job)).evaluate("video => !video.muted && video.webkitAudioDecodedByteCount > 0")
