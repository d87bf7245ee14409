"""The server's page, in headless Chromium at a phone's size."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import CLASSES, FOLDERS

import jaxwir

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
TOKEN = "sixteen-or-more-letters"
DROP = """bytes => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], "<i>dropped</i>"));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the path")
def test_a_picture_gets_its_label_and_thumbnails_and_names_stay_text(edge):
    expect.set_options(timeout=30_000)
    with jaxwir.serve(edge / "index", port=0, token=TOKEN) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])
        page, faults = browser.new_page(viewport={"width": 360, "height": 700}, is_mobile=True, has_touch=True), []
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(server.url)
        page.fill("#token", "wrong")
        page.press("#token", "Enter")
        expect(page.locator("#status")).to_contain_text("not accepted")
        page.fill("#token", TOKEN)
        page.press("#token", "Enter")
        expect(page.locator("#about")).to_have_text("100 images, 7 classes")

        page.set_input_files("#camera", edge / "photos" / FOLDERS[2] / "2.png")
        expect(page.locator("#label")).to_have_text(CLASSES[2])
        expect(page.locator("#neighbours span")).to_have_text([FOLDERS[2]] * 10)
        expect(page.locator("#result img")).to_have_count(11)
        for image in page.locator("#result img").all():
            expect(image).to_have_js_property("naturalWidth", 8)
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        page.evaluate(DROP, list(b"no picture"))
        expect(page.locator("#status")).to_have_text("<i>dropped</i>: not an image in a known format")
        expect(page.locator("#result")).to_be_hidden()
        page.evaluate(DROP, list((edge / "photos" / "café" / "4.png").read_bytes()))
        expect(page.locator("#label")).to_have_text("café")
        assert not faults
