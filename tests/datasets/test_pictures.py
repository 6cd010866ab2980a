"""Data sets of pictures, and of folders of slices."""

import itertools
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from builders import alarms, make_case, preflight, write_config
from datasets_builders import cases, layout_alarms, noted_files, only_alarm, write_layout
from segpilot.config import load_config
from segpilot.datasets.discovery.layouts import read_dataset
from segpilot.datasets.discovery.scans import find_scans


def save_picture(name, pixels):
    Path("data", name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(Path("data", name))


def write_stacks(image_pattern, label_pattern):
    for number in range(3):
        image, label = make_case(number)
        for depth in range(6, 10):
            save_picture(image_pattern.format(number, depth), image[:, :, depth] // 8 + 125)
            save_picture(label_pattern.format(number, depth), label[:, :, depth])


@pytest.mark.parametrize("listed", [False, True])
def test_a_folder_of_numbered_slices_is_one_case(listed):
    write_stacks("images/case{}/{}.png", "labels/case{}/{}.png")
    if listed:
        Path("data/cases.csv").write_text(
            "image,label\n" + "".join(f"images/case{n},labels/case{n}\n" for n in range(3))
        )
    found = cases()
    assert {name: case.label for name, case in found.items()} == {
        f"case{n}": Path(f"data/labels/case{n}") for n in range(3)
    }
    assert not read_dataset(load_config(write_config())).unused
    assert [case.name for case in find_scans([Path("data")], load_config(write_config())).cases] == list(found)


@pytest.mark.parametrize("is_numbered_on", [True, False])
def test_a_few_pictures_that_show_no_order_are_never_silently_a_stack(is_numbered_on):
    rows = ["image,label"]
    for fold, number in itertools.product((1, 2), range(4)):
        image, label = (array[:, :, 8] for array in make_case(3 * (4 * fold + number)))
        files = [f"fold{fold}/{kind}/{number + 4 * fold * is_numbered_on}.png" for kind in ("images", "labels")]
        save_picture(files[0], image // 8 + 125)
        save_picture(files[1], label)
        rows.append(",".join(files))
    if not is_numbered_on:
        assert len(cases(**only_alarm("layout-guessed").cures[1].fix)) == 8
        Path("data/list.csv").write_text("\n".join(rows))
    assert len(cases()) == 8 and not layout_alarms()


def write_discs(pattern, centres):
    """A picture and a mask for each centre. The pattern takes images or labels, and the centre's key."""
    random = np.random.default_rng(0)
    rows, columns = np.indices((40, 80))
    for key, (row, column) in centres.items():
        disc = np.hypot(rows - row, columns - column) < 9
        save_picture(pattern.format("images", *key), 150 * disc + random.integers(1, 30, disc.shape))
        save_picture(pattern.format("labels", *key), disc * (1 + (rows > row)))


@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.parametrize("are_slices", [True, False])
def test_pictures_that_are_only_similar_to_their_neighbours_get_a_question(are_slices, batches):
    random = np.random.default_rng(0)
    centres = {}
    for batch, number in itertools.product(range(1, 1 + batches), range(18)):
        of_one_patient = (20 + random.normal(), 15 + 25 * (number // 6) + random.normal())
        centres[batch, number] = (15 + batch, 15 + 2 * number) if are_slices else of_one_patient
    write_discs("{}/batch{}/{}.png", centres)
    if are_slices:
        assert len(cases()) == batches and not layout_alarms(data={"fold": "all"})
        return
    question = only_alarm("layout-guessed")
    assert question.severity == "error" and all(cure.by_hand for cure in question.cures)
    read_dataset(load_config(write_config())).table_update.save()  # as `init` does before it is answered
    assert [len(cases(**cure.fix)) for cure in question.cures] == [batches, 18 * batches]
    assert not any(layout_alarms(data=cure.fix["data"] | {"fold": "all"}) for cure in question.cures)


def patients_question(**changes):
    return alarms(preflight(**changes)).get("patient-unclear")


def write_slices(name, patients, slices):
    """Each patient's disc lies elsewhere, and moves a little from slice to slice."""
    places = np.random.default_rng(0).permutation(len(patients))
    random = np.random.default_rng(1)
    rows, columns = np.indices((40, 80))
    for (patient, place), z in itertools.product(zip(patients, places, strict=True), range(slices)):
        disc = np.hypot(rows - 12 - 16 * (place % 2), columns - 10 - 9 * place - 1.5 * z) < 9
        file = name.format(patient=patient, z=z, number=100 * place + z)
        save_picture(f"images/{file}.png", 100 * disc + 40 + rows + random.integers(0, 5, disc.shape))
        save_picture(f"labels/{file}.png", disc * (1 + rows % 2))


@pytest.mark.parametrize(
    ("name", "patients", "slices"),
    [
        ("slice{z}_pat{patient}", range(6), 6),
        ("slice{z}_pat{patient}", range(6), 3),
        ("E{z}K{patient}", range(5), 8),
        ("{z}-{patient}", ["ada", "bo", "cy", "di", "ed"], 7),
        ("{patient}_z{z}", ["ada", "bo", "cy"], 12),
        ("z{z}_{patient}", ["ada", "bo"], 12),
        ("{patient}/{number}", ["ada", "bo", "cy"], 12),
    ],
)
def test_where_another_part_of_the_names_may_be_the_patient_one_line_settles_it(name, patients, slices):
    write_slices(name, patients, slices)
    question = patients_question()
    assert question.severity == "error" and all(cure.by_hand for cure in question.cures)
    grouped, as_guessed = (cure.fix for cure in question.cures)
    assert not patients_question(**grouped) and not patients_question(**as_guessed)
    read_dataset(load_config(write_config())).table_update.save()  # as `init` does before it is answered
    groups = Counter((case.patient, case.fold) for case in cases(**grouped).values())
    assert list(groups.values()) == [slices] * len(patients)
    assert len({fold for _, fold in groups}) == min(5, len(patients))


def test_patients_that_the_pixels_confirm_get_no_question():
    write_slices("pat{patient}_slice{z}", range(6), 6)
    assert not patients_question()


def test_a_few_kinds_of_unrelated_pictures_get_no_question():
    write_slices("{patient}_{z}", ["benign", "malignant"], 14)
    random = np.random.default_rng(0)
    for kind in "benign", "malignant":
        files = sorted(Path("data/images").glob(f"{kind}*"))
        for file, content in zip(random.permutation(files), [file.read_bytes() for file in files], strict=True):
            file.write_bytes(content)
    assert not patients_question()


def test_loose_slices_of_one_scan_stay_on_one_side():
    write_stacks("images/c{}_slice{}.jpg", "masks/c{}_slice{}.png")
    validation = [case for case in cases().values() if case.part == "validation"]
    assert (len(validation), len({case.name[:2] for case in validation})) == (4, 1)


def test_pictures_in_a_folder_for_each_patient_stay_on_one_side():
    for patient, number in itertools.product(range(5), range(7)):
        for suffix in "", "_mask":
            save_picture(f"TCGA_{patient}/TCGA_{patient}_{number}{suffix}.tif", np.eye(4))
    validation = [case for case in cases().values() if case.part == "validation"]
    assert (len(validation), len({case.images[0].parent for case in validation})) == (7, 1)


def test_previews_beside_volumes_are_only_noted():
    write_layout(["images/c#"], "labels/c#")
    save_picture("images/overview.png", make_case(0)[1][:, :, 8])
    report = preflight()
    assert not layout_alarms(report)
    assert noted_files(report) == {"images/overview.png"}


def test_a_label_map_is_taken_beside_a_mask_for_each_of_its_classes():
    for number in range(3):
        image, label = (array[8] for array in make_case(number))
        name = f"sub-{number}/micr/sub-{number}_sample-{number}_SEM"
        save_picture(f"{name}.png", image // 8 + 125)
        for words, mask in {
            "both": np.choose(label, [0, 127 + number % 2, 255]),
            "wall": 255 * (label == 1),
            "core": 255 * (label == 2),
        }.items():
            save_picture(f"derivatives/labels/{name}_seg-{words}-manual.png", mask)
    dataset = read_dataset(load_config(write_config()))
    assert ["both" in case.label.name for case in dataset.cases] == [True] * 3
    assert dataset.value_names == {127: "wall", 128: "wall", 255: "core"}
    assert not any(entry.lost for entry in dataset.unused)
    config = preflight(data={"modality": "SEM"}, preprocess={"window": None}).config
    assert (config.labels.map, config.names) == ({127: 1, 128: 1, 255: 2}, ["background", "wall", "core"])


@pytest.mark.slow
def test_the_published_axons(real_data):
    dataset = read_dataset(load_config(write_config(data={"root": str(real_data / "axons")})))
    assert (len(dataset.cases), len({case.patient for case in dataset.cases})) == (10, 8)
    assert [dataset.value_names[value] for value in (127, 128, 255)] == ["myelin", "myelin", "axon"]
