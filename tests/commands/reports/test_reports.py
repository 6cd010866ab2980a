"""Pictures, pages and spreadsheets."""

import base64
import csv
import io
import re
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
import tifffile
from PIL import Image

import segpilot
from builders import AFFINE, AXIS_ORDERS, make_case, save, write_config
from evaluation_builders import line, old_run, save_pairs, scores_of, write_run
from segpilot.commands.predict.page import write_predictions_page
from segpilot.commands.reports.pictures import Layer, ShownScan, busiest_voxel, draw, views
from segpilot.config import load_config
from segpilot.datasets.cases import Case
from segpilot.formats.colours import colour
from segpilot.formats.grid import Grid
from segpilot.formats.volume import ArrayVolume
from segpilot.inference.confidence import CaseSummary


def test_names_stay_text_in_the_spreadsheet_and_the_page():
    save_pairs(**{"007": (line(1, 2), line(1, 2))})
    config = write_config(class_names=["background", "=1+1", "<b>ä</b>"])
    segpilot.evaluate("pred", "truth", config=config, csv="s.csv", html="s.html")
    rows = list(csv.DictReader(Path("s.csv").read_text(encoding="utf-8-sig").splitlines()))
    assert [(row["case"], row["name"], row["dice"]) for row in rows] == [
        ("'007", "'=1+1", "1.0"),
        ("'007", "<b>ä</b>", "1.0"),
    ]
    page = Path("s.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;ä" in page and "<b>ä" not in page
    assert page.count("data:image/jpeg") == 6


def test_names_stay_text_in_a_comparison(cli):
    runs = [write_run(run, scores_of({"<u>": (1, 1)}, names=("<s>", r"$\x$"))) for run in ("[red]<i>", r"$\y$")]
    assert "[red]<i>" in cli("compare", *runs, "--html", "c.html", "--latex", "c.tex")
    page = Path("c.html").read_text(encoding="utf-8")
    assert all(f"&lt;{tag}&gt;" in page and f"<{tag}>" not in page for tag in "usi")
    for plot in re.findall(r"svg\+xml;base64,([^\"]+)", page):
        assert not ElementTree.fromstring(base64.b64decode(plot)).findall(".//{*}i")
    latex = Path("c.tex").read_text(encoding="utf-8")
    assert r"\$\textbackslash{}y\$ & 1" in latex and r"{[}red]\textless{}i\textgreater{} & 1" in latex
    segpilot.compare(write_run("=2+2", scores_of({"<u>": (1, 1)}, names=("<s>", "@x"))), runs[0], csv="c.csv")
    assert "\n'=2+2," in Path("c.csv").read_text(encoding="utf-8")


def test_the_page_draws_on_the_scans_that_it_is_given(cli):
    save_pairs(a=(line(1, 0), line(1, 0)))
    command = "evaluate", "--pred", "pred", "--truth", "truth", "--num-classes", 2
    save("scans/b_0000.nii.gz", line(10, 90))
    assert "scans has no scan for a" in cli(*command, "--images", "scans", "--html", "black.html")
    save("scans/a_0000.nii.gz", line(10, 90))
    cli(*command, "--images", "scans", "--html", "drawn.html")
    assert Path("black.html").read_bytes() != Path("drawn.html").read_bytes()


@pytest.mark.parametrize("order", AXIS_ORDERS[::5], ids=str)
def test_pictures_have_their_letters_on_the_right_sides(order):
    corner = np.zeros((4, 4, 4), np.float32)
    corner[2:, 2:, 2:] = 1  # right, anterior, superior
    turned = nib.Nifti1Image(corner, np.eye(4)).as_reoriented(order)
    image = np.asanyarray(turned.dataobj)
    for view in views(
        Grid(image.shape, turned.affine), np.argwhere(image)[0].tolist(), image, np.zeros(image.shape, int)
    ):
        assert view.rgb[0, 0, 0] == 255
        assert not view.rgb[-1, :].any() and not view.rgb[:, -1].any()
        assert {view.letters[0], view.letters[3]} < set("RAS")


def test_the_outline_and_the_ring_lie_at_their_voxel():
    mask = np.zeros((26, 26, 26), int)
    mask[20, 5, 13] = 3
    axial, *_ = views(Grid(mask.shape, np.eye(4)), [20, 5, 13], None, mask, mark=True)
    for drawn in colour(3), (255, 255, 255):
        assert np.argwhere((axial.rgb == drawn).all(axis=2)).mean(axis=0).tolist() == pytest.approx([252, 67], abs=0.6)


def test_the_ground_truth_is_white_over_the_prediction():
    truth = np.pad(np.ones((4, 4, 4), int), 4)
    axial, *_ = views(Grid(truth.shape, np.eye(4)), [6, 6, 6], None, 3 * np.roll(truth, 2, axis=0), truth)
    white, coloured = (np.argwhere((axial.rgb == drawn).all(axis=2)) for drawn in ((255, 255, 255), colour(3)))
    assert white[:, 1].mean() - coloured[:, 1].mean() > 40


def test_the_planes_show_a_small_class_beside_a_large_one():
    classes = np.zeros((20, 20, 20), int)
    classes[:10, :10, :10] = 1
    classes[15, 3, 4] = 2
    picture = draw(ShownScan(Grid(classes.shape, np.eye(4))), busiest_voxel(classes), [Layer("", classes)], "-abc")
    assert picture.legend == {1: "a", 2: "b"}


def test_every_channel_is_drawn_and_a_colour_picture_in_colour():
    image, label = make_case(0)
    case = Case("a", (save("a_ct.nii.gz", image), save("a_pet.nii.gz", -image)))
    scan = ShownScan.read(case, load_config(write_config(data={"modality": ["CT", "PET"]})))
    ct, pet = draw(scan, busiest_voxel(label), [Layer("", label)], "-ab").rows
    assert (ct[0].caption, pet[0].caption) == ("CT, axial", "PET, axial") and ct[0].uri != pet[0].uri

    colours = np.zeros((20, 40, 3), np.uint8)
    colours[:10, :20, 2] = 255
    Image.fromarray(colours).save("b.png")
    scan = ShownScan.read(Case("b", (Path("b.png"),)), load_config(write_config(data={"modality": ["R", "G", "B"]})))
    [[tile]] = draw(scan, [0, 0, 0], [Layer("", np.zeros(scan.grid.shape, int))], "-").rows
    shown = Image.open(io.BytesIO(base64.b64decode(tile.uri.partition(",")[2])))
    assert (shown.width, tile.letters) == (2 * shown.height, "")
    assert shown.getpixel((9, 9)) == pytest.approx((0, 0, 255), abs=5)


def test_the_page_of_a_run_names_it_its_network_and_its_data():
    segpilot.evaluate(run=old_run("first_try"), html="s.html")
    page = Path("s.html").read_text(encoding="utf-8")
    assert all(
        f"<td>{start}" in page for start in ("first_try", load_config("first_try/config.yaml").model.name, "data (CT)")
    )


def test_the_page_of_predictions_has_the_least_confident_first():
    image, label = make_case(0)
    confidences = {"sure": 0.9, "<unsure>": 0.2, "gone": 0.5}
    cases = [Case(name, (save(f"scans/{name}.nii.gz", image),)) for name in confidences]
    masks = {name: save(f"masks/{name}.nii.gz", label) for name in confidences}
    summaries = {
        name: CaseSummary(
            name=name,
            confidence=value,
            volumes_ml={"liver": 1234.5},
            flags=["spleen is missing"],
            removed=[],
            voxels={},
        )
        for name, value in confidences.items()
    }
    Path("scans/gone.nii.gz").unlink()
    config = load_config(write_config(class_names=["background", "liver", "spleen"]))
    write_predictions_page(Path("p.html"), cases, masks, summaries, config, {"cut": "it is cut short"})
    page = Path("p.html").read_text(encoding="utf-8")
    assert re.findall(r"<h3>\d. (.*)</h3>", page) == ["&lt;unsure&gt;", "gone", "sure"]
    assert all(text in page for text in ("1,234&nbsp;mL", "spleen is missing", "it is cut short", "can't be drawn"))
    assert page.count("data:image/jpeg") == 6


def test_a_time_series_is_drawn_at_its_first_frame_and_a_tiff_mask_on_its_placed_scan():
    images, labels = (np.stack(arrays, axis=-1) for arrays in zip(*map(make_case, range(3)), strict=True))
    for name, array in ("cine.nii", images), ("cine_mask.nii", labels):
        series = nib.Nifti1Image(array, AFFINE)
        series.header.set_xyzt_units("mm", "sec")
        series.header.set_zooms((1.5, 1.5, 2, 0.04))
        nib.save(series, name)
    tifffile.imwrite("first.tif", labels[..., 0].T)
    pictures = []
    for scan, mask in (Path("cine.nii"), "cine_mask.nii"), (save("first.nii", images[..., 0]), "first.tif"):
        summary = CaseSummary(name="a", confidence=1, volumes_ml={}, flags=[], removed=[], voxels={"class 1": 7})
        config = load_config(write_config())
        write_predictions_page(Path("p.html"), [Case("a", (scan,))], {"a": Path(mask)}, {"a": summary}, config)
        page = Path("p.html").read_text(encoding="utf-8")
        assert "7&nbsp;pixels" in page and ("first frame" in page) == mask.startswith("cine")
        pictures.append(re.findall(r'src="(.*?)"', page))
    assert len(pictures[0]) == 3 and pictures[0] == pictures[1]


def drawn_slices(classes, affine):
    """What `draw_slices` makes of a black scan with this mask."""
    scan = ArrayVolume(np.zeros(classes.shape), affine)
    config = load_config(write_config())
    return segpilot.draw_slices(SimpleNamespace(classes=classes, scan=scan, files=(), frames=(), config=config), 60)


@pytest.mark.parametrize(
    ("spacing", "plane", "letters", "size", "corner"),
    [
        ((1, 1, 1), "axial", "ALPR", (40, 60), (0, 0)),
        ((2, 1, 5), "axial", "ALPR", (60, 45), (0, 0)),
        ((1, 3, 2), "coronal", "SLIR", (60, 60), (-1, 0)),
        ((4, 2, 3), "sagittal", "SPIA", (60, 30), (-1, 0)),
    ],
)
def test_slices_are_the_thick_ones_with_their_aspect_in_any_axis_order(spacing, plane, letters, size, corner):
    classes = np.zeros((20, 30, 10), np.int16)
    classes[12:, 18:, :4] = 1  # right, anterior and inferior
    stored = nib.Nifti1Image(classes, np.diag([*spacing, 1.0]))
    for order in AXIS_ORDERS[::7]:
        turned = stored.as_reoriented(order)
        slices = drawn_slices(np.asarray(turned.dataobj), turned.affine)
        assert (slices.plane, slices.letters) == (plane, letters)
        assert len(slices.images) == {"sagittal": 20, "coronal": 30, "axial": 10}[plane]
        image = Image.open(io.BytesIO(base64.b64decode(slices.images[slices.best][0].partition(",")[2])))
        red = np.array(image)[..., 0].astype(int) - np.array(image)[..., 2] > 30
        assert image.size == size and red[corner] and red.mean() < 0.25


def test_a_speckled_mask_can_be_drawn():
    classes = np.random.default_rng(0).integers(0, 3, (320, 320, 2))
    picture = draw(ShownScan(Grid(classes.shape, np.eye(4))), [0, 0, 0], [Layer("", classes)], ["a", "b", "c"])
    assert Image.open(io.BytesIO(base64.b64decode(picture.rows[0][0].uri.partition(",")[2]))).size == (320, 320)
