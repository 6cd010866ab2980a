import ast
import gc
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from batch_builders import cache
from builders import preflight, rewrite, with_voxel
from segpilot.core.preprocessing import preprocess_case
from segpilot.errors import SegpilotError
from segpilot.training.cache import _files_reached_from


def test_a_corrected_label_is_never_served_stale(config):
    before = cache(preflight())
    rewrite("data/labelsTr/case1.nii.gz", with_voxel(2, (17, 2, 3)))
    after = cache(preflight())
    assert [old.folder == new.folder for old, new in zip(before, after, strict=True)] == [True, False, True, True]
    assert after[1].array("label")[0, 15, 2, 3] == 2
    assert cache(preflight(labels={"map": {1: 2, 2: 1}}))[0].folder != before[0].folder


def test_a_thread_can_open_a_case_while_another_is_parsing_its_header(config):
    """numpy parses it with ast. In Python 3.11, that fails if garbage collection lets another thread parse too."""
    case = cache(preflight())[0]
    other = threading.Thread(target=case.array, args=["label"])

    def let_the_other_thread_run(*_):
        caller = sys._getframe().f_back
        if caller and caller.f_code is ast.parse.__code__ and other.ident is None:
            other.start()
            other.join(timeout=0.1)

    thresholds = gc.get_threshold()
    gc.callbacks.append(let_the_other_thread_run)
    gc.set_threshold(1, 10**6, 10**6)
    try:
        assert case.array("image").shape[1:] == case.shape
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


def test_a_file_that_changes_after_the_preflight_is_refused(config):
    report = preflight()
    rewrite("data/labelsTr/case1.nii.gz", with_voxel(2))
    with pytest.raises(SegpilotError, match="changed since the preflight"):
        cache(report)


@pytest.mark.parametrize("name", ["image.npy", "label.npy", "positions.npy", "case.json"])
def test_a_damaged_cache_file_is_built_again(name, config, caplog):
    file = cache(preflight())[0].folder / name
    sound = file.read_bytes()
    file.write_bytes(sound[:-5] + b"\x55" + sound[-4:])
    cache(preflight())
    assert file.read_bytes() == sound
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    ("edited", "key"), [("my_step.py", "extra"), ("my_helper.py", "extra"), ("my_step.py", "before")]
)
def test_an_edit_to_a_transform_of_ones_own_or_to_its_helper_rebuilds_the_cache(edited, key, config, monkeypatch):
    Path("my_helper.py").write_text("def shifted(image):\n    return image + 1\n")
    Path("my_step.py").write_text(
        "from my_helper import shifted\ndef step(data):\n    return data | {'image': shifted(data['image']) + 1}\n"
    )
    monkeypatch.syspath_prepend(Path.cwd())

    def first_case():
        try:
            return cache(preflight(preprocess={key: ["my_step.step"], "window": [-2000, 2000]}))[0]
        finally:  # as in a new process
            del sys.modules["my_step"], sys.modules["my_helper"]

    before = first_case()
    assert first_case().folder == before.folder
    Path(edited).write_text(Path(edited).read_text().replace("+ 1", "+ 11"))
    np.testing.assert_allclose(
        first_case().array("image"), before.array("image") + (10 if key == "extra" else 10 / 4000), atol=1e-5
    )


def test_the_key_covers_the_preprocessing_code_and_not_the_augmentation():
    covered = {file.name for file in _files_reached_from(sys.modules[preprocess_case.__module__])}
    assert {"preprocessing.py", "interpolation.py", "reading.py", "repairs.py", "structures.py"} <= covered
    assert {"nifti.py", "series.py", "rtstruct.py", "pictures.py", "grid.py", "label_map.py"} <= covered
    assert not {"data.py", "intensity.py", "schema.py", "names.py", "splits.py", "writers.py"} & covered


def with_window(highest):
    return cache(preflight(preprocess={"window": [-175, highest]}))


def copies():
    return len(list(Path(".cache").rglob("image.npy"))) / 4


def test_reading_an_entry_keeps_it_however_long_ago_its_run_began(config):
    running = with_window(250)
    for path in Path(".cache").rglob("*"):
        os.utime(path, (0, 0))
    images = [case.array("image").copy() for case in running]
    with_window(300)
    assert copies() == 2 and np.array_equal(running[0].array("image"), images[0])


def test_a_cache_that_was_deleted_is_built_again_in_the_same_process(config):
    earlier = with_window(250)
    shutil.rmtree(".cache")
    assert with_window(250) == earlier and copies() == 1


def test_what_has_not_been_used_for_long_is_removed_but_no_file_of_the_users(config):
    with_window(250)
    notes = Path(".cache/segpilot/cases/notes/notes.txt")
    notes.parent.mkdir()
    notes.touch()
    for path in Path(".cache").rglob("*"):
        os.utime(path, (0, 0))
    with_window(300)
    assert copies() == 1 and notes.exists()


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
def test_the_default_cache_is_its_owners_alone_and_a_folder_of_the_users_keeps_its_mode(config):
    for folder in ".cache/segpilot", "shared":
        Path(folder).mkdir(parents=True)
        Path(folder).chmod(0o775)
    for settings in {}, {"cache_dir": "shared"}, {"cache_dir": "new"}:
        cache(preflight(**settings))
    assert [Path(folder).stat().st_mode & 0o777 for folder in (".cache/segpilot", "shared", "new")] == [
        0o700,
        0o775,
        0o700,
    ]


def test_a_cache_that_cannot_be_written_is_named(config, cli, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: ".cache" not in str(path))  # root may write anywhere
    cli("preflight", "--config", config)
    assert "--set cache_dir=" in cli("train", "--config", config, status=2)
