"""The server's page, in headless Chromium."""

import shutil
import socket
import threading

import pytest
import uvicorn
from helpers import encode_png, make_images
from playwright.sync_api import expect, sync_playwright
from server_helpers import load_labels, make_png_images, make_unknown_png_image, save_frozen_learner

from steadylearn import Learner
from steadylearn.server.app import create_app
from steadylearn.server.guards import AccessPolicy
from steadylearn.server.service import LearnerService

CHROMIUM_PATH = shutil.which("chromium")
MARKUP_LABEL = "<img src=x onerror=alert(1)>"
DROP_SCRIPT = """photos => {
    const dataTransfer = new DataTransfer();
    for (const bytes of photos) dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""

pytestmark = pytest.mark.skipif(CHROMIUM_PATH is None, reason="chromium is not on PATH")


@pytest.fixture
def path(tmp_path):
    return save_frozen_learner(tmp_path / "model.safetensors")


@pytest.fixture
def url(path):
    app = create_app(LearnerService(path), AccessPolicy(token="secret"))
    server = uvicorn.Server(uvicorn.Config(app, ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        server.should_exit = True
        thread.join()


@pytest.fixture
def page(url):
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM_PATH, args=["--disable-gpu"])
        yield browser.new_page()
        browser.close()


def drop_photos(page, photos):
    page.evaluate(DROP_SCRIPT, list(map(list, photos)))


def test_photos_are_labeled_and_errors_reviewed_with_the_keyboard(page, url, path):
    script_errors, requested_urls = [], []
    page.on("pageerror", lambda error: script_errors.append(error))
    page.on("request", lambda request: requested_urls.append(request.url.removeprefix("blob:")))
    page.goto(url)
    page.get_by_label("This server requires a token").fill("secret")
    page.keyboard.press("Enter")
    expect(page.locator("#class-summary")).to_have_text("30 examples")

    stored_photo = encode_png(make_images([0])[0])
    photos = [*make_png_images([1]), make_unknown_png_image(), b"not a photo", stored_photo]
    drop_photos(page, photos)
    cards = page.locator("#photo-cards .card")
    expect(cards.nth(3).locator("bdi")).to_have_count(3)
    expect(cards.nth(0).locator("bdi").first).to_have_text("bee")
    expect(cards.nth(1).locator(".badge")).to_have_text("Unknown")
    expect(cards.nth(2).get_by_role("alert")).to_contain_text("not an image")

    page.keyboard.press("Enter")
    expect(cards.nth(0).locator(".badge")).to_have_text("Learned: bee")
    page.keyboard.press("n")
    page.keyboard.insert_text(MARKUP_LABEL)
    page.keyboard.press("Enter")
    expect(page.locator("#class-list bdi").first).to_have_text(MARKUP_LABEL)
    expect(cards.nth(1).locator(".badge")).to_have_text(f"Learned: {MARKUP_LABEL}")
    expect(page.locator("img[src=x]")).to_have_count(0)
    learner = Learner.load(path)
    assert learner.list_examples()[-2:] == list(
        zip(learner.encode(photos[:2]).ids, ["bee", MARKUP_LABEL], strict=True)
    )

    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Delete")
    expect(page.locator("#class-summary")).to_have_text("31 examples")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    second_label = cards.nth(0).locator("bdi").nth(1).text_content()
    page.keyboard.press("2")
    expect(cards.nth(0).locator(".badge")).to_have_text(f"Learned: {second_label}")

    learner = Learner.load(path)
    learner.relabel([0], ["bee"])
    learner.save(path)
    page.get_by_role("button", name="Label errors").click()
    suspects = page.locator("#error-cards .card")
    expect(suspects).to_have_count(2)
    expect(suspects.locator("img:visible")).to_have_count(2)
    for index in range(2):
        page.keyboard.press("Enter")
        expect(suspects.nth(index).locator(".badge")).to_contain_text("Relabeled")
    labels = load_labels(path)
    assert (labels[0], labels[learner.encode(photos[:1]).ids[0]], len(labels)) == ("ant", "bee", 31)
    assert script_errors == []
    assert all(requested_url.startswith(url) for requested_url in requested_urls)
