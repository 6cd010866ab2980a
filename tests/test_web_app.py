"""examples/web_app.py: in a real browser against a real process, and through Flask's client for the many bad files."""

import base64
import gzip
import html
import io
import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from urllib.parse import urlsplit

import nibabel as nib
import numpy as np
import pydicom
import pytest
from PIL import Image

import segpilot
from builders import AFFINE, REPOSITORY, SHAPE, make_case, voxels
from formats_builders import write_series
from inference_builders import ORACLE, save_run

APP = REPOSITORY / "examples/web_app.py"
NAMES = ["background", "<i>liver</i>", "</script>spleen"]
IMAGE, LABEL = make_case(0)


def zipped(members, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def nifti(array=IMAGE, affine=AFFINE):
    return nib.Nifti1Image(array, affine).to_bytes()


def series(folder="series", array=IMAGE):
    return {f"DICOM/{folder}/1.2.{file.name}": file.read_bytes() for file in write_series(folder, array).files}


def deflated(files, padding=0):
    """The same DICOM files in the deflated transfer syntax, each with so many further bytes."""
    packed = {}
    for name, content in files.items():
        tags, file = pydicom.dcmread(io.BytesIO(content)), io.BytesIO()
        tags.file_meta.TransferSyntaxUID = pydicom.uid.DeflatedExplicitVRLittleEndian
        tags.EncapsulatedDocument = bytes(padding)
        tags.save_as(file)
        packed[name] = file.getvalue()
    return packed


def claiming(shape):
    header = nib.Nifti1Image(IMAGE, AFFINE).header
    header.set_data_shape(shape)
    return header.binaryblock + bytes(100)


@pytest.fixture
def post(monkeypatch):
    """Uploads files to an app with a limit of 1 MB. Returns the status and the page, and checks that nothing stays."""
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", os.path.abspath("temporary"))

    def send(files, **changes):
        predictor = segpilot.Predictor.load(save_run(**ORACLE, **changes), trust_imports=True)
        app = runpy.run_path(str(APP))["create_app"](predictor, 10**6)
        app.root_path = str(APP.parent)
        scan = [(io.BytesIO(content), name) for name, content in files.items()]
        answer = app.test_client().post("/", data={"scan": scan})
        assert not list(Path("temporary").glob("segpilot-*"))
        assert os.getcwd() not in answer.text and str(REPOSITORY) not in answer.text
        return answer.status_code, html.unescape(answer.text)

    return send


def downloaded(page):
    content, name = re.search(r'base64,([^"]*)" download="([^"]*)"', page).groups()
    Path(name).write_bytes(base64.b64decode(content))
    return name


BAD_FILES = {
    "cut.nii.gz": (lambda: gzip.compress(nifti())[:-500], "cut.nii.gz: it ends early"),
    "text.nii": (lambda: b"hello", "text.nii: it starts with b'hello'"),
    "flat.nii": (lambda: nifti(IMAGE * 0), "flat.nii"),
    "scan.nhdr": (lambda: b"NRRD0004", "scan.nhdr: the name must end in"),
    "cut.zip": (lambda: zipped({"a.nii": nifti()})[:-50], "cut.zip: it is damaged"),
    "empty.zip": (lambda: zipped({"notes.txt": "hello"}), "Found no scan in the upload"),
    "two.zip": (lambda: zipped(series("a") | series("b")), "holds the scans"),
    "large.zip": (lambda: zipped({"a": bytes(600_000), "b": bytes(600_000)}), "over the limit of 1 MB"),
    "large.nii": (lambda: gzip.compress(nifti() + bytes(10**6)), "over the limit of 1 MB"),
    "nested.zip": (lambda: zipped({"a.nii.gz": gzip.compress(nifti() + bytes(10**6))}), "over the limit of 1 MB"),
    "bzip2.zip": (lambda: zipped({"a.nii": nifti()}, zipfile.ZIP_BZIP2), "the usual method, Deflate"),
    "deflated.zip": (lambda: zipped(deflated(series(), padding=10**5)), "over the limit of 1 MB"),
    "claims.nii": (lambda: claiming((1000, 1000, 1000)), "claims.nii: it has 1,000,000,000 voxels"),
    "coarse.nii": (lambda: nifti(affine=AFFINE @ np.diag([9, 9, 9, 1])), "the limit is 500,000"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_gets_a_message_without_the_servers_paths(name, post):
    content, message = BAD_FILES[name]
    status, page = post({name: content()})
    assert status == 422 and message in page


def test_deflated_dicom_files_within_the_limit_are_read(post):
    status, page = post({"a.zip": zipped(deflated(series()))})
    assert status == 200 and np.array_equal(voxels(downloaded(page)), LABEL)


def test_a_zip_reaches_no_file_outside_its_folder(post):
    Path("private.raw").write_bytes(IMAGE.tobytes(order="F"))
    header = "NDims = 3\nDimSize = 20 18 16\nElementSpacing = 1.5 1.5 2\nElementType = MET_SHORT\n"
    header += "TransformMatrix = -1 0 0 0 -1 0 0 0 1\nOffset = 3 4 5\n"
    header += f"ElementDataFile = {Path('private.raw').absolute()}\n"
    Path("scan.mhd").write_text(header)
    assert segpilot.Predictor.load(save_run(**ORACLE), trust_imports=True).predict("scan.mhd").labels.any()
    status, page = post({"a.zip": zipped({"scan.mhd": header, "../../../outside.json": "{}"})})
    assert status == 422 and "Found no scan" in page
    assert not list(Path().rglob("outside*"))


def test_a_failure_of_the_network_names_no_folder(post, monkeypatch):
    monkeypatch.setattr("own_parts.Oracle.forward", lambda self, image: 1 / 0)
    status, page = post({"a.nii": nifti()})
    assert status == 422 and re.search(r": test_web_app.py:\d+: ZeroDivisionError", page)


def test_channels_come_as_several_files_in_any_order(post):
    two_channels = {"data": {"modality": ["CT", "PET"]}}
    pet = nifti(np.abs(IMAGE[::-1]))
    status, page = post({"a_pet.nii": pet, "a_ct.nii": nifti()}, **two_channels)
    assert status == 200 and np.array_equal(voxels(downloaded(page)), LABEL)
    assert [len(images) for images in json.loads(re.search("const images = (.*);", page)[1])] == [2] * SHAPE[2]
    status, page = post({"a_pet.nii": pet}, **two_channels)
    assert status == 422 and "a_pet.nii: it has one channel" in page


def test_a_picture_gets_a_picture_as_its_mask(post):
    picture = np.array([0, 90, 200], np.uint8)[LABEL[:, :, 7]] + (IMAGE[:, :, 7] % 8).astype(np.uint8)
    Image.fromarray(picture).save("a.png")
    flat = {"data": {"modality": "SEM"}, "patch_size": [16, 16, 1], "preprocess": {"spacing": [1, 1, 1]}}
    flat["preprocess"]["window"] = [-45, 255]
    status, page = post({"a.png": Path("a.png").read_bytes()}, **flat)
    assert status == 200 and f"{(LABEL[:, :, 7] == 1).sum()} pixels" in page
    assert np.array_equal(Image.open(downloaded(page)), LABEL[:, :, 7])


def test_a_time_series_shows_its_first_frame_and_gives_all_masks(post):
    scan = nib.Nifti1Image(np.stack([IMAGE, make_case(2)[0]], axis=3), AFFINE)
    scan.header.set_xyzt_units("mm", "msec")
    scan.header["pixdim"][4] = 40
    status, page = post({"cine.nii": scan.to_bytes()})
    assert status == 200 and "first of 2 frames" in page and "1.46 mL" in page
    assert np.array_equal(voxels(downloaded(page)), np.stack([LABEL, make_case(2)[1]], axis=3))


@pytest.fixture
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("needs Chromium or Chrome on the PATH")
    offline = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", *offline])


@pytest.fixture
def address():
    """Of the app in a process of its own, whose temporary files go into temporary/."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("temporary").mkdir()
    environment = os.environ | {"TMPDIR": os.path.abspath("temporary"), "PYTHONPATH": os.pathsep.join(sys.path)}
    python = [sys.executable, "-P"]  # or examples/own_parts.py would hide the tests' module of that name
    command = [*python, APP, save_run(**ORACLE, class_names=NAMES), "--trust-imports", "--max-mb=1"]
    with subprocess.Popen([*command, f"--port={port}"], env=environment, stdout=subprocess.PIPE, text=True) as app:
        try:
            assert f"Open http://127.0.0.1:{port} " in app.stdout.readline()
            yield f"http://127.0.0.1:{port}/"
        finally:
            app.terminate()
    assert app.returncode == 0


def drop(page, name, content):
    page.set_input_files("#scan", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def mask_from(page):
    with page.expect_download() as event:
        page.get_by_role("link", name="Download").click()
    event.value.save_as(event.value.suggested_filename)
    return nib.load(event.value.suggested_filename)


def shows_a_mask(page):
    """Whether the slice on the screen has a colour in it."""
    rgb = np.array(Image.open(io.BytesIO(page.locator("#views img").screenshot())).convert("RGB"), int)
    return np.mean(np.ptp(rgb, axis=2) > 40) > 0.05


@pytest.mark.slow
def test_two_colleagues_in_a_browser(browser, address):
    requests, complaints = [], []

    def keep_local(route):
        requests.append(route.request.url)
        return route.continue_() if route.request.url == address else route.abort()

    first, second = pages = [browser.new_context().new_page() for _ in range(2)]
    for page in pages:
        page.route("**/*", keep_local)
        page.on("console", lambda message: complaints.append(message.text))  # as of a fetch that the page forbids
        page.on("pageerror", lambda error: complaints.append(error.message))
        page.goto(address)

    other_image, other_label = make_case(2)
    other_image[other_label == 2] = -100
    drop(first, "<b>Müller & 1.nii.gz", gzip.compress(nifti()))
    drop(second, "export.zip", zipped(series(array=other_image) | {"README.txt": "hello"}))
    for page in pages:
        page.wait_for_selector("#views img[src]")

    assert first.inner_text("h2") == "<b>Müller & 1.nii.gz"
    assert first.locator("tr").all_inner_texts() == ["■ <i>liver</i>\t1.46 mL", "■ </script>spleen\t1.46 mL"]
    assert first.locator(".warning").count() == 0
    assert second.locator(".warning").all_inner_texts() == ["</script>spleen is missing"]
    assert "Müller" not in second.content()
    for page, label in (first, LABEL), (second, other_label % 2):
        mask = mask_from(page)
        assert np.array_equal(mask.dataobj, label) and np.allclose(mask.affine, AFFINE)

    assert first.inner_text("#number") == "5" and shows_a_mask(first)
    first.hover("#views")
    first.mouse.wheel(0, -100)
    first.wait_for_selector("#number:text-is('4')")
    assert not shows_a_mask(first)
    first.press("#slider", "ArrowRight")
    assert shows_a_mask(first)
    assert complaints == []

    drop(first, "large.nii", bytes(10**6))
    assert "limit of 1 MB" in first.inner_text("#error") and first.locator("#views").count() == 0
    drop(first, "<u>.nii", b"hello")
    first.wait_for_selector("#error:has-text('<u>.nii: it starts with')")

    assert set(requests) == {address}
    assert not [file for file in Path("temporary").rglob("*") if file.is_file()]
    for path in "web_app.py", "static/web_app.py", "model.pt":
        assert first.request.get(address + path).status == 404
    with socket.create_connection(("127.0.0.1", urlsplit(address).port), timeout=60) as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nContent-Length: 1000001\r\n\r\n")
        assert b" 413 " in connection.recv(100)  # before any of the upload has arrived
