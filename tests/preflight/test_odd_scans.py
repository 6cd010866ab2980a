"""Scans unlike the training data: in a data set, and before a prediction."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

from builders import alarms, save, voxels
from preflight_builders import AFFINE, BODY, SHAPE, X, Y, Z, ball, body_alarms, body_case, body_report, write_bodies
from segpilot import SegpilotError
from segpilot.config.schema import Preflight
from segpilot.datasets.cases import Case
from segpilot.datasets.reading import read_image
from segpilot.formats.readers import open_volume
from segpilot.preflight.fingerprint import Fingerprint, check_scan

IMAGE = "data/images/case2.nii.gz"


def padded(value, dtype=np.int16):
    return lambda image: np.where(BODY, image.astype(float), value).astype(dtype)


def with_hot_voxels(image):
    image = image.astype(np.float32)
    image[17, 12:15, 3] = 1e6
    return image


def with_scattered(value, where=~BODY):
    chosen = where & (np.random.default_rng(0).random(SHAPE) < 0.05)
    return lambda image: np.where(chosen, value, image).astype(np.int16)


HARMFUL = {  # the modality, the fault, its code, and whether it stops training too
    "CT padded with 3071": ("CT", padded(3071), "image-padding", True),
    "CT padded with water": ("CT", padded(0), "image-padding", False),
    "CT inverted": ("CT", lambda image: -image, "not-hounsfield", True),
    "CT without its slope": ("CT", lambda image: image * 10, "intensity-outlier", True),
    "an MRI among CT": ("CT", lambda image: body_case(2, "MR")[0], "not-hounsfield", True),
    "an interpolated MRI among CT": ("CT", lambda image: body_case(2, "MR")[0] - 20, "intensity-outlier", True),
    "MR padded with -1024": ("MR", padded(-1024), "image-padding", True),
    "MR padded with its maximum": ("MR", lambda image: padded(image.max())(image), "image-padding", False),
    "MR with a scattered 9999": ("MR", with_scattered(9999), "image-padding", True),
    "MR with a scattered 32767": ("MR", with_scattered(32767), "image-padding", True),
    "MR inverted": ("MR", lambda image: 1100 - image, "intensity-outlier", False),
    "MR with hot voxels": ("MR", with_hot_voxels, "intensity-outlier", True),
    "a CT among MR": ("MR", lambda image: body_case(2)[0], "intensity-outlier", True),
}
REPAIRABLE = {  # the modality, the fault, and the factor and offset that it leaves on the body's values
    "CT padded with 32767": ("CT", padded(32767), 1, 0),
    "CT padded with 32767 before its intercept": ("CT", padded(32767 - 1024), 1, 0),
    "CT padded with -32768": ("CT", padded(-32768), 1, 0),
    "CT read as unsigned": ("CT", lambda image: image.astype(np.uint16), 1, 0),
    "CT without its intercept": ("CT", lambda image: image + 1024, 1, 0),
    "MR padded with 65535": ("MR", padded(65535, np.uint16), 1, 0),
    "MR padded with -32768": ("MR", padded(-32768), 1, 0),
    "MR wrapped in one organ": ("MR", lambda image: (image.astype(int) * 40).astype(np.int16), 40, 0),
    "MR wrapped in both": ("MR", lambda image: (image.astype(int) * 60).astype(np.int16), 60, 0),
    "MR wrapped in 8 bits": ("MR", lambda image: (image // 5).astype(np.int8), 0.2, 0),
    "MR with negative noise as unsigned": ("MR", lambda image: (image - 8).astype(np.uint16), 1, -8),
}
HARMLESS = {
    "CT padded with -1024": ("CT", padded(-1024)),
    "CT padded with -3024": ("CT", padded(-3024)),
    "CT with saturated metal": ("CT", lambda image: np.where(ball((24, 11, 12), 1), 32767, image).astype(np.int16)),
    "CT with metal": ("CT", lambda image: np.where(image > 240, 3071, image).astype(np.int16)),
    "CT clipped to the window": ("CT", lambda image: image.clip(-175, 250)),
    "MR masked": ("MR", padded(0)),
    "MR on another scale": ("MR", lambda image: image * np.float32(1700)),
    "MR that fills 15 bits": ("MR", lambda image: image * 31),
    "MR that fills 16 bits": ("MR", lambda image: image.astype(np.uint16) * 62),
    "MR stretched over int16": ("MR", lambda image: (image * 60.0 - 32768).astype(np.int16)),
    "MR z-scored": ("MR", lambda image: ((image - image.mean()) / image.std()).astype(np.float32)),
    "MR masked and z-scored": ("MR", lambda image: np.where(BODY, (image - 420) / 90, 0).astype(np.float32)),
    "MR saturated in 8 bits": ("MR", lambda image: (image / 2.5).clip(0, 255).astype(np.uint8)),
}


def stored_fingerprint(report):
    return Fingerprint.from_json(json.loads(json.dumps(Fingerprint.of(report.survey).as_json(), allow_nan=False)))


def said_of(file, report, fingerprint=None, **preflight):
    config = report.config.model_copy(update={"preflight": Preflight(**preflight)})
    findings, _ = check_scan([open_volume(Path(file))], config, fingerprint or stored_fingerprint(report))
    return [f"{finding.severity} {finding.code}" for finding in findings]


@pytest.mark.parametrize("name", HARMFUL)
def test_what_cannot_be_repaired_gets_no_mask_unless_it_is_accepted(name):
    modality, spoil, code, stops_training = HARMFUL[name]
    write_bodies(modality=modality)
    report = body_report(modality)
    save("new.nii.gz", spoil(body_case(9, modality)[0]), AFFINE)
    assert said_of("new.nii.gz", report) == [f"error {code}"]
    assert said_of("new.nii.gz", report, accept={code: ["other"]}) == [f"error {code}"]
    assert said_of("new.nii.gz", report, accept={code: ["new"]}) == [f"warning {code}"]

    save(IMAGE, spoil(voxels(IMAGE).copy()), AFFINE)
    found = body_alarms(modality)
    found.pop("window-mismatch", None)
    assert {code: finding.files for code, finding in found.items()} == {code: ["images/case2.nii.gz"]}
    assert (found[code].severity == "error") == stops_training


@pytest.mark.parametrize("name", REPAIRABLE)
def test_what_is_unambiguous_is_repaired_for_training_and_prediction_alike(name):
    modality, spoil, factor, offset = REPAIRABLE[name]
    write_bodies(modality=modality)
    sound = body_case(9, modality)[0]
    new = save("new.nii.gz", spoil(sound), AFFINE)
    report = body_report(modality)
    assert said_of(new, report) == ["warning image-repaired"]
    [read], _ = read_image(Case("new", (new,)), report.config)
    errors = np.abs(read - (sound * float(factor) + offset))
    assert errors[BODY].max() < 1 and errors.max() < 70

    as_stored = body_report(modality, preprocess={"repair": False, "window": None})
    assert np.array_equal(read_image(Case("new", (new,)), as_stored.config)[0][0], spoil(sound))
    [refusal] = said_of(new, as_stored)
    assert refusal.startswith("error")

    write_bodies(lambda image, label: (spoil(image), label), modality)
    report = body_report(modality)
    assert report.ok and len(alarms(report)["image-repaired"].files) == 6
    for case, facts in report.survey.scanned:
        assert facts.channels[0].highest == read_image(case, report.config)[0][0].max()


def test_a_lost_intercept_among_sound_scans_takes_the_users_word():
    write_bodies(lambda image, label: (image + 1024, label), only=[2])
    finding = body_alarms()["not-hounsfield"]
    assert finding.severity == "error" and finding.fix == {"preflight": {"accept": {"not-hounsfield": ["case2"]}}}
    assert not body_alarms(**finding.fix)


def with_object(value, noise=0, dtype=np.uint16, centre=(17, 12, 4), radius=2):
    bright = np.random.default_rng(0).normal(value, noise, SHAPE)
    return lambda image: np.where(ball(centre, radius), bright, image).clip(max=65535).astype(dtype)


def crop_around_bone(soft_tissue, bone):
    return lambda image: np.where(ball((17, 15, 10), 11), bone, soft_tissue) + image % 9


def with_spot(image):
    squares = (X - 17) ** 2 + (Y - 12) ** 2 + (Z - 4) ** 2
    return (image + 90_000 * np.exp(-squares / 2)).clip(max=65535).astype(np.uint16)


UNUSUAL = {  # sound scans that look like one of the faults above
    "a saturated spot": ("MR", with_spot),
    "a saturated object": ("MR", with_object(65535, radius=4)),
    "a saturated object at the border": ("MR", with_object(32767, dtype=np.int16, centre=(0, 30, 4), radius=4)),
    "an object that saturates a 12-bit camera": ("MR", with_object(65520, radius=4)),
    "a nearly saturated object": ("MR", with_object(65000, 500)),
    "a bright object": ("MR", with_object(63000, 300)),
    "a bright object as floats": ("MR", with_object(65400, 50, np.float32)),
    "a negative object as floats": ("MR", lambda image: (image.astype(int) * 40).astype(np.int16).astype(np.float32)),
    "a close crop of bright tissue": (
        "MR",
        lambda image: np.where(image < 600, 820 + image % 20, image // 2 * 3 - 500),
    ),
    "an extracted brain": ("CT", lambda image: np.where(BODY, 35 + image % 30, 0)),
    "a crop within the liver": ("CT", lambda image: 70 + image % 90),
    "a crop of bone in muscle": ("CT", lambda image: crop_around_bone(45, 1000)(image) - 50 * (Z == 0)),
    "a crop of bone in fat": ("CT", crop_around_bone(-100, 1000)),
    "a crop around metal": ("CT", lambda image: np.where(ball((17, 15, 10), 5), 9000, -100 + image % 170)),
    "a CT clipped at -100": ("CT", lambda image: image.clip(-100)),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_a_sound_but_unusual_scan_is_neither_changed_nor_refused(name):
    modality, change = UNUSUAL[name]
    write_bodies(modality=modality)
    image = change(body_case(9, modality)[0])
    new = save("new.nii.gz", image.astype(np.int16) if image.dtype == int else image, AFFINE)
    report = body_report(modality)
    assert np.array_equal(read_image(Case("new", (new,)), report.config)[0][0], image)
    assert not [finding for finding in said_of(new, report) if finding.startswith("error")]


def test_bone_above_the_window_is_no_error_but_a_lesion_lost_in_the_background_is():
    write_bodies(lambda image, label: (np.where(label, image + 800, image), label))
    assert body_alarms()["window-mismatch"].severity == "warning"
    write_bodies(lambda image, label: (np.where(label, image - 800, image), label))
    assert body_alarms()["window-mismatch"].severity == "error"


def test_an_empty_slice_among_slices_is_no_error():
    write_bodies(lambda image, label: (image[:, :, 10:11], label[:, :, 10:11]), "MR")
    save(IMAGE, 0 * voxels(IMAGE), AFFINE)
    assert body_alarms("MR", patch_size=[16, 16, 1])["image-constant"].severity == "error"
    save("data/labels/case2.nii.gz", np.uint8(voxels(IMAGE)), AFFINE)
    assert body_report("MR", patch_size=[16, 16, 1]).ok


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_usual_and_harmless_stays_quiet(name):
    modality, change = HARMLESS[name]
    write_bodies(modality=modality)
    save("new.nii.gz", change(body_case(9, modality)[0]), AFFINE)
    assert said_of("new.nii.gz", body_report(modality)) == []
    save(IMAGE, change(voxels(IMAGE).copy()), AFFINE)
    assert not [file for finding in body_alarms(modality).values() for file in finding.files if "images" in file]


def save_without_orientation(path, array):
    image = nib.Nifti1Image(array, None)
    image.header.set_zooms((2, 2, 2))
    nib.save(image, path)


def test_headers_of_new_scans():
    write_bodies()
    report = body_report()
    image = voxels(IMAGE)
    save_without_orientation("bare.nii.gz", image)
    assert said_of("bare.nii.gz", report) == ["error orientation-missing"]
    assert said_of(save("blank.nii.gz", image, np.eye(4)), report) == ["error orientation-missing"]
    assert said_of(save("tilted.nii.gz", image, AFFINE + 0.5 * np.eye(4, k=1) * [0, 0, 1, 0]), report) == [
        "warning header-sheared"
    ]
    assert said_of(save("thick.nii.gz", image[:, :, ::4], AFFINE * [1, 1, 4, 1]), report) == ["warning size-outlier"]
    assert said_of(save("large.nii.gz", image, AFFINE * [2.5, 2.5, 2.5, 1]), report) == ["warning size-outlier"]


def test_a_thick_axis_that_has_moved_is_named():
    write_bodies(affine=AFFINE * [1, 1, 3, 1])
    report = body_report()

    def message(stretch):
        volume = open_volume(save("new.nii.gz", body_case(9)[0], AFFINE * [*stretch, 1]))
        [finding], _ = check_scan([volume], report.config, stored_fingerprint(report))
        return finding.message

    assert "along another axis" in message([3, 1, 1])
    assert "along another axis" not in message([1, 1, 12]) + message([3, 3, 3])


@pytest.mark.parametrize(
    ("change", "is_other"),
    [
        (lambda image: np.pad(image, [(0, 14), (9, 0), (0, 0)]), False),
        (lambda image: np.where(BODY, image, np.int16(400) * (Z > 0) + image), True),
        (lambda image: np.where(BODY, image // 8 + 900 * (X > 20), image).astype(np.int16), True),
    ],
    ids=["more air", "more tissue", "another layout"],
)
def test_other_anatomy_is_warned_of(change, is_other):
    write_bodies(modality="MR")
    report = body_report("MR")
    new = save("new.nii.gz", change(body_case(9, "MR")[0]), AFFINE)
    assert said_of(new, report) == ["warning anatomy-outlier"] * is_other
    assert said_of(new, report, accept=["anatomy-outlier"]) == []


def test_the_order_of_a_files_axes_is_no_other_anatomy():
    write_bodies(lambda image, label: (image + np.int16(600) * (BODY & (X > 20)), label), "MR")
    scan = nib.load(IMAGE).as_reoriented([[2, -1], [0, -1], [1, 1]])
    nib.save(nib.Nifti1Image(np.asanyarray(scan.dataobj) + np.int16(1), scan.affine, dtype=np.int16), "new.nii.gz")
    assert said_of("new.nii.gz", body_report("MR")) == []


def test_a_missing_orientation_is_an_error_in_one_case_and_a_note_in_all():
    write_bodies()
    for kind in "images", "labels":
        save_without_orientation(f"data/{kind}/case2.nii.gz", voxels(f"data/{kind}/case2.nii.gz"))
    finding = body_alarms()["orientation-missing"]
    assert (finding.severity, finding.files) == ("error", ["images/case2.nii.gz"])

    for file in Path("data").glob("*/*.nii.gz"):
        save_without_orientation(file, voxels(file))
    report = body_report()
    assert [finding.severity for finding in report.findings if finding.code == "orientation-missing"] == ["note"]
    save_without_orientation("new.nii.gz", body_case(9)[0])
    assert said_of("new.nii.gz", report) == []


@pytest.mark.parametrize(("degrees", "is_named"), [(0.1, False), (15, True)])
def test_a_sheared_header(degrees, is_named):
    sheared = AFFINE.copy()
    sheared[1, 2] = 2 * np.tan(np.radians(degrees))
    write_bodies(affine=sheared)
    assert ("header-sheared" in body_alarms()) == is_named


def test_padding_that_every_case_shares_is_still_named():
    write_bodies(lambda image, label: (padded(9999)(image), label), "MR")
    assert len(body_alarms("MR")["image-padding"].files) == 6


def test_no_warning_fires_on_the_runs_own_scans_but_they_excuse_no_other():
    write_bodies(lambda image, label: (padded(3071)(image), label), only=[2])
    report = body_report()
    [held_out, *_] = [case for case, _ in report.survey.scanned if case.part == "validation"]
    for file in held_out.files:
        save(file, voxels(file), AFFINE * [3, 3, 3, 1])
    report = body_report()
    assert {"image-padding", "size-outlier"} <= {finding.code for finding in report.findings}
    for case, _ in report.survey.scanned:
        assert said_of(case.images[0], report) == []
    assert said_of(save("new.nii.gz", padded(3071)(body_case(9)[0]), AFFINE), report) == ["error image-padding"]


def test_a_checkpoint_without_a_fingerprint_still_gets_the_sure_warnings():
    write_bodies()
    report = body_report()
    old = Fingerprint(least_field_of_view=[70, 60, 40], most_field_of_view=[72, 64, 40])
    assert said_of(IMAGE, report, old) == []
    assert said_of(save("new.nii.gz", padded(3071)(voxels(IMAGE)), AFFINE), report, old) == ["error image-padding"]
    assert said_of(save("new.nii.gz", voxels(IMAGE), AFFINE * [3, 1, 1, 1]), report, old) == ["warning size-outlier"]


def test_an_image_that_cannot_be_predicted_is_an_error():
    write_bodies()
    volume = open_volume(save("new.nii.gz", np.full(SHAPE, np.nan, np.float32), AFFINE))
    findings, _ = check_scan([volume], body_report().config, None)
    assert ("image-not-finite", "error") in [(finding.code, finding.severity) for finding in findings]


def test_volumes_of_the_training_labels():
    def without_small_organ(image, label):
        label[label == 2] = 0
        label[30:33, 10:13, 2:6] = 1
        return image, label

    write_bodies(without_small_organ, only=[2])
    fingerprint = stored_fingerprint(body_report(data={"fold": "all"}))
    large, small = np.bincount(body_case(0)[1].ravel())[1:] * 0.008
    assert fingerprint.volume_ranges()[1] == pytest.approx((large, large + 36 * 0.008))
    assert fingerprint.volume_ranges()[2] == pytest.approx((0, small))

    report = body_report(data={"fold": "all"}, labels={"annotated": {"case2": [1]}})
    assert stored_fingerprint(report).volume_ranges()[2] == pytest.approx((small, small))


def test_a_damaged_fingerprint_is_refused():
    with pytest.raises(SegpilotError, match="fingerprint is damaged"):
        Fingerprint.from_json({"classes": "none"})


MICRONS = np.diag([1e-4, 1e-4, 1e-4, 1]) @ AFFINE


def test_a_picture_without_its_pixel_size_is_told_where_to_put_it():
    write_bodies(modality="MR", affine=MICRONS)
    report = body_report("MR")
    preprocess = report.config.preprocess.model_copy(update={"spacing": (1e-4, 1e-4, 1.0)})
    config = report.config.model_copy(update={"preprocess": preprocess})
    Image.fromarray(np.eye(32, dtype=np.uint8)).save("new.png")
    [finding], _ = check_scan([open_volume(Path("new.png"))], config, stored_fingerprint(report))
    assert "it has no pixel size" in finding.message and "in a JSON file" in finding.message
    assert "Export" not in finding.message


def test_a_scale_that_all_cases_share_is_no_error_but_one_apart_is():
    write_bodies(modality="MR", affine=MICRONS)
    report = body_report("MR")
    assert not alarms(report)
    assert said_of(save("new.nii.gz", body_case(9, "MR")[0], MICRONS), report) == []
    assert said_of(save("new.nii.gz", body_case(9, "MR")[0], AFFINE), report) == ["error spacing-implausible"]

    write_bodies(modality="MR")
    for kind in "images", "labels":
        save(f"data/{kind}/case2.nii.gz", voxels(f"data/{kind}/case2.nii.gz"), MICRONS)
    assert body_alarms("MR")["spacing-implausible"].files == ["images/case2.nii.gz"]


def test_slices_are_a_data_set_but_a_lone_one_among_scans_is_an_error():
    def one_slice(image, label):
        return image[:, :, 10:11], label[:, :, 10:11]

    write_bodies(one_slice)
    report = body_report(patch_size=[16, 16, 1])
    assert not alarms(report)
    new = save("new.nii.gz", one_slice(*body_case(9))[0], AFFINE)
    assert said_of(new, report) == []

    write_bodies()
    assert "error not-3d" in said_of(new, body_report())
    write_bodies(one_slice, only=[2])
    assert body_alarms()["not-3d"].files == ["images/case2.nii.gz"]


def test_a_4d_file_with_a_time_step_is_called_a_time_series():
    write_bodies()
    for file in Path("data/images").iterdir():
        series = nib.Nifti1Image(np.stack([voxels(file)] * 10, axis=3), AFFINE)
        series.header.set_xyzt_units("mm", "sec")
        series.header.set_zooms((2, 2, 2, 0.5))
        nib.save(series, file)
    finding = body_alarms()["image-channels"]
    assert "a time series of 10 frames" in finding.message and "10 channels" not in finding.message
