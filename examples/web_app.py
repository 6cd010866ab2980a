"""A page on which a colleague segments a scan, without Python. It needs the extra "web".

python examples/web_app.py runs/mine

One request brings the scan, and its answer holds all slices and the mask. So the server keeps nothing between
requests, and has no file to serve. The page is web_app.html. docs/sharing.md describes the limits.
"""

import argparse
import base64
import gzip
import logging
import os
import re
import signal
import tempfile
import threading
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import flask
import waitress
from pydicom.filereader import read_dataset, read_preamble
from pydicom.uid import DeflatedExplicitVRLittleEndian
from werkzeug.datastructures import FileStorage
from werkzeug.exceptions import HTTPException

import segpilot
from segpilot import SegpilotError

# NRRD and MetaImage are left out, since their headers can name any other file on this computer as their data.
ENDINGS = (".zip", ".nii", ".nii.gz", ".dcm", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".json")
MASK_ENDINGS = {".png": ".png", ".jpg": ".png", ".jpeg": ".png", ".tif": ".tif", ".tiff": ".tif"}
MAX_FILES = 20_000  # in a zip
HEADERS = {
    "Cache-Control": "no-store",  # the browser keeps no copy of the slices on its disk
    "Content-Security-Policy": "default-src 'unsafe-inline'; img-src data:; form-action 'self'",  # it fetches nothing
}


def create_app(predictor: segpilot.Predictor, max_bytes: int) -> flask.Flask:
    app = flask.Flask(__name__, template_folder=".", static_folder=None)
    one_at_a_time = threading.Lock()  # two scans together could exhaust the memory

    def page(**content: Any) -> str:
        return flask.render_template("web_app.html", config=predictor.config, max_bytes=max_bytes, **content)

    @app.get("/")
    def ask() -> str:
        return page()

    @app.post("/")
    def answer() -> tuple[str, int]:
        uploads = flask.request.files.getlist("scan")
        with one_at_a_time, tempfile.TemporaryDirectory(prefix="segpilot-upload-") as folder:
            try:
                save_uploads(uploads, Path(folder), max_bytes)
                prediction = predictor.predict(folder, max_voxels=max_bytes // 2)  # a scan has two bytes a voxel
                name = Path(uploads[0].filename.removesuffix(".gz")).stem
                return page(**results_of(prediction, name, Path(folder))), 200
            except SegpilotError as error:
                return page(error=without_paths(str(error), Path(folder))), 422

    @app.errorhandler(HTTPException)
    def explain(error: HTTPException) -> tuple[str, int]:
        return page(error=error.description), error.code

    @app.after_request
    def add_headers(response: flask.Response) -> flask.Response:
        response.headers.update(HEADERS)
        return response

    return app


def save_uploads(uploads: list[FileStorage], folder: Path, max_bytes: int) -> None:
    """Put the files into `folder`, and unpack the zips. Raise a SegpilotError if they hold more than `max_bytes`."""
    room = max_bytes
    for upload in uploads:
        name = Path(upload.filename).name
        if not name.lower().endswith(ENDINGS):
            raise SegpilotError(f"{name}: the name must end in one of {' '.join(ENDINGS)}. Put DICOM files in a zip.")
        if name.lower().endswith(".zip"):
            files = unzip(upload.stream, folder / name, max_bytes)
        else:
            upload.save(folder / name)
            files = [folder / name]
        for file in files:
            room -= unpacked_size(file, room)
            if room < 0:
                raise SegpilotError(f"{name}: unpacked, the upload is over the limit of {max_bytes // 10**6} MB.")


def unzip(stream: IO[bytes], folder: Path, max_bytes: int) -> list[Path]:
    """zipfile never writes more than a member declares, and never writes outside the folder."""
    try:
        with zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if sum(member.file_size for member in members) > max_bytes or len(members) > MAX_FILES:
                limit = f"{max_bytes // 10**6} MB or {MAX_FILES:,} files"
                raise SegpilotError(f"{folder.name}: unpacked, it is over the limit of {limit}. Zip only one scan.")
            for member in members:
                if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others unpack unbounded
                    raise SegpilotError(f"{folder.name}: it isn't packed with the usual method, Deflate. Zip it again.")
                if "." in member.filename and not member.filename.lower().endswith(ENDINGS):
                    member.filename += "_"  # segpilot then reads it only if its content is DICOM
            return [Path(archive.extract(member, folder)) for member in members]
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
        raise SegpilotError(f"{folder.name}: it is damaged, or has a password. Zip the scan again.") from error


def unpacked_size(file: Path, room: int) -> int:
    """A packed file's size is counted only until it exceeds `room`. segpilot itself reports a damaged file."""
    with suppress(gzip.BadGzipFile, zlib.error, EOFError), gzip.open(file) as stream:
        return stream.seek(room + 1)
    with suppress(Exception), file.open("rb") as stream:  # pydicom raises errors of many kinds for a damaged file
        read_preamble(stream, force=True)
        meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)  # it is never packed
        if meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
            return len(zlib.decompressobj(-zlib.MAX_WBITS).decompress(stream.read(), room + 1))
    return file.stat().st_size


def results_of(prediction: Any, name: str, folder: Path) -> dict[str, Any]:
    """What the page shows of a prediction."""
    slices = segpilot.draw_slices(prediction)
    ending = MASK_ENDINGS.get(prediction.files[0].suffix.lower(), ".nii.gz")
    mask = prediction.save(folder / "result" / f"{name}_mask{ending}")
    summary = prediction.frames[0] if prediction.frames else prediction.summary
    return {
        "files": [without_paths(str(file), folder) for file in prediction.files],
        "slices": slices,
        "summary": summary,
        "frames": len(prediction.frames),
        "warnings": [without_paths(warning, folder) for warning in prediction.warnings],
        "mask_name": mask.name,
        "mask": base64.b64encode(mask.read_bytes()).decode(),
    }


def without_paths(message: str, folder: Path) -> str:
    """Name uploaded files as the colleague does. Of the server's other files, give only the last part of the path."""
    message = message.replace(f"{folder}{os.sep}", "").replace(str(folder), "the upload")
    return re.sub(r"(?<![^\s'(])(/|[A-Z]:\\)\S*[/\\]", "", message)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("runs", nargs="+", help="a run's folder or a checkpoint; several are averaged")
    parser.add_argument("--host", default="127.0.0.1", help="another address lets other computers in, without a login")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-mb", type=int, default=500, help="the largest upload, packed or unpacked")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change the run's config")
    parser.add_argument("--trust-imports", action="store_true", help="let the checkpoint import the code it names")
    args = parser.parse_args()

    max_bytes = args.max_mb * 10**6
    try:
        predictor = segpilot.Predictor.load(args.runs, overrides=args.set, trust_imports=args.trust_imports)
        app = create_app(predictor, max_bytes)
        server = waitress.create_server(app, host=args.host, port=args.port, max_request_body_size=max_bytes)
    except (SegpilotError, OSError) as error:
        parser.exit(1, f"The app can't start: {error}\n")
    logging.getLogger("segpilot").setLevel(logging.ERROR)  # warnings name the uploads, and belong on the page
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as after Ctrl-C, an upload in progress is deleted
    print(f"Open http://{args.host}:{args.port} in a browser. Ctrl-C stops the app.", flush=True)
    server.run()


if __name__ == "__main__":
    main()
