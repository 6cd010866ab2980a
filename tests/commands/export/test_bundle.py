import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from monai.bundle import ConfigWorkflow

import segpilot
from builders import AFFINE, AXIS_ORDERS, TINY_UNETR, make_case, read_json, save, voxels, with_voxel
from inference_builders import OBLIQUE, ORACLE, REGIONS, save_run

IMAGE = make_case(0)[0]
MIRROR = {"batch_augment": [], "augment": [{"name": "RandFlipd", "spatial_axis": axis} for axis in (0, 2)]}
IDS = "bundle_root dataset_dir output_dir device preprocessing network_def inferer postprocessing evaluator run"


def lowest_dice(mask, expected):
    values = np.unique(expected)
    assert len(values) > 2 and set(np.unique(mask)) == set(values)
    return min(2 * ((mask == v) & (expected == v)).sum() / ((mask == v).sum() + (expected == v).sum()) for v in values)


@pytest.fixture
def run_bundle(monkeypatch):
    """Exports a run, and lets MONAI run the bundle on scans/ in this process."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(checkpoint):
        segpilot.export_model(checkpoint, "bundle", format="bundle")
        places = {"bundle_root": "bundle", "dataset_dir": "scans", "output_dir": "masks"}
        files = {"config_file": "bundle/configs/inference.json", "meta_file": "bundle/configs/metadata.json"}
        workflow = ConfigWorkflow(**files, logging_file=False, workflow_type="infer", **places)
        workflow.initialize()
        assert workflow.check_properties() == []
        workflow.run()

    yield run
    for name in "scripts", "scripts.steps":
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_monai_alone_gives_our_mask_of_a_resampled_cropped_ct_that_is_not_ras(cli):
    scan = nib.Nifti1Image(np.pad(IMAGE, [(3, 2), (4, 5), (2, 0)], constant_values=-1000), AFFINE)
    Path("scans").mkdir()
    nib.save(scan.as_reoriented([[2, -1], [0, -1], [1, 1]]), "scans/ct.nii.gz")
    run = save_run(
        **MIRROR,
        preprocess={"spacing": [1, 1.2, 3]},
        inference={"mirror": True, "keep_pieces": {"1": 3}},
        class_names=["background", "$import absent", "%fat"],
        stored={"source_values": [0, 7, 300]},
    )
    cli("export", "--run", run, "--format", "bundle", "--out", "bundle")
    assert set(IDS.split()) <= read_json("bundle/configs/inference.json").keys()
    output = read_json("bundle/configs/metadata.json")["network_data_format"]["outputs"]["pred"]
    assert output["channel_def"] == {"0": "background", "7": " $import absent", "300": " %fat"}

    Path("blocker").mkdir()
    Path("blocker/segpilot.py").write_text("raise ImportError('segpilot is not installed')")
    environment = os.environ | {"PYTHONPATH": "blocker"}
    assert subprocess.run([sys.executable, "-c", "import segpilot"], env=environment, capture_output=True).returncode
    command = "-m monai.bundle run --config_file bundle/configs/inference.json --meta_file bundle/configs/metadata.json"
    places = "--bundle_root bundle --dataset_dir scans --output_dir masks"
    done = subprocess.run([sys.executable, *command.split(), *places.split()], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()

    ours = segpilot.Predictor.load(run).predict("scans/ct.nii.gz")
    assert lowest_dice(voxels("masks/ct_seg.nii.gz"), ours.labels) >= 0.99
    np.testing.assert_allclose(nib.load("masks/ct_seg.nii.gz").affine, ours.affine)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": TINY_UNETR, "patch_size": 32, "preprocess": {"spacing": 2.25, "window": None}},
        {**REGIONS, "inference": {"keep_pieces": {"foreground": 1, "2": 2}}},
        {"patch_size": [16, 16, 1], "preprocess": {"orientation": "slices-last"}, "inference": {"batch_size": 16}},
        {"preprocess": {"crop_foreground": False, "extra": [{"name": "GaussianSmoothd", "sigma": 0.6}]}},
        {"preprocess": {"before": [{"name": "ShiftIntensityd", "offset": 60}]}, "inference": {"blending": "constant"}},
        {"inference": {"min_component_ml": {"1": 0.02, "2": 0.01}}},
    ],
    ids=["z-scored unetr", "regions", "slice-wise", "extra", "before", "small components"],
)
def test_each_recipe_gives_our_mask_on_oblique_scans_in_any_axis_order(settings, run_bundle):
    Path("scans").mkdir()
    for number in 0, 13, 30, 47:
        nib.save(nib.Nifti1Image(IMAGE, OBLIQUE).as_reoriented(AXIS_ORDERS[number]), f"scans/s{number}.nii")
    run_bundle(save_run(**settings))
    predictor = segpilot.Predictor.load("model.pt")
    for scan in Path("scans").iterdir():
        assert lowest_dice(voxels(f"masks/{scan.stem}_seg.nii.gz"), predictor.predict(scan).labels) >= 0.99


def test_channels_come_in_one_file_or_in_several_and_each_has_its_own_window(run_bundle):
    pet = with_voxel(np.nan, dtype=np.float32)(np.abs(IMAGE[::-1].clip(-100)))
    files = [save("scans/p1_pet.nii", pet), save("scans/p1_CT.nii", IMAGE)]
    save("scans/both.nii", np.stack([pet, IMAGE], axis=3))
    preprocess = {"window": [None, [-175, 250]], "replace_non_finite": 0}
    coarse = [save("scans/p2_pet.nii", pet), save("scans/p2_CT.nii", IMAGE[:18:2], AFFINE @ np.diag([2.1, 1, 1, 1]))]
    run_bundle(save_run(data={"modality": ["PET", "CT"]}, preprocess=preprocess))
    ours = segpilot.Predictor.load("model.pt").predict(coarse).labels
    assert lowest_dice(voxels("masks/p2_pet_seg.nii.gz"), ours) >= 0.99
    ours = segpilot.Predictor.load("model.pt").predict(files).labels
    assert lowest_dice(voxels("masks/p1_pet_seg.nii.gz"), ours) >= 0.99
    assert lowest_dice(voxels("masks/both_seg.nii.gz"), ours) >= 0.99


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (ORACLE, "model.name"),
        ({"preprocess": {"extra": ["own_parts.brighten_in_place"]}}, "preprocess.extra.0"),
        ({"preprocess": {"extra": [{"name": "ShiftIntensityd", "offset": "$1"}]}}, "preprocess.extra.0.offset"),
    ],
)
def test_what_a_bundle_cannot_express_is_refused_by_key(settings, key, cli):
    text = cli("export", "--run", save_run(**settings), "--trust-imports", "--format=bundle", "--out=bundle", status=2)
    assert f"{key}:" in text and not Path("bundle").exists()


def test_a_bundle_does_not_drop_a_predictor_in_silence(cli):
    run = save_run(predictor="segpilot.Predictor")
    assert "predictor=null" in cli(
        "export", "--run", run, "--out", "b", "--format", "bundle", "--trust-imports", status=2
    )


def test_nrrd_in_each_space_and_metaimage_come_back_where_they_lie(run_bundle):
    import nrrd
    import SimpleITK

    SimpleITK.WriteImage(SimpleITK.ReadImage(save("ct.nii", IMAGE)), save("scans/meta.nii", IMAGE).with_suffix(".mha"))
    Path("scans/meta.nii").unlink()
    for space, signs in {"LPS": [-1, -1, 1], "RAS": [1, 1, 1], "left-anterior-superior": [-1, 1, 1]}.items():
        placed = np.diag(signs) @ AFFINE[:3]
        header = {"space": space, "space directions": placed[:, :3].T, "space origin": placed[:, 3]}
        nrrd.write(f"scans/{space}.nrrd", IMAGE, header)
    run_bundle(save_run())
    ours = segpilot.Predictor.load("model.pt").predict("ct.nii").labels
    masks = list(Path("masks").iterdir())
    assert len(masks) == 4
    for mask in masks:
        assert lowest_dice(voxels(mask), ours) >= 0.99
        np.testing.assert_allclose(nib.load(mask).affine, AFFINE)


def export(cli, run, out="bundle", status=0):
    return cli("export", "--run", run, "--format", "bundle", "--out", out, status=status)


def files_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def edit(name, **keys):
    Path("bundle/configs", name).write_text(json.dumps(read_json(f"bundle/configs/{name}") | keys))


def test_a_bundle_replaces_only_an_earlier_one_and_keeps_its_edits(cli):
    export(cli, save_run())
    assert "## Methods" in Path("bundle/docs/model_card.md").read_text(encoding="utf-8")
    assert "a folder of its own" in export(cli, "model.pt", ".", status=2)
    assert "where a folder is needed" in export(cli, "model.pt", "model.pt", status=2)

    edit("metadata.json", authors="Müller", references=["a paper"])
    Path("bundle/docs/README.md").write_text("Mine")
    old_weights = Path("bundle/models/model.pt").read_bytes()
    for seed in 1, 2:
        export(cli, save_run(seed=seed, preprocess={"window": [-500, seed]}))
        metadata = read_json("bundle/configs/metadata.json")
        assert (metadata["authors"], metadata["references"]) == ("Müller", ["a paper"])
        assert Path("bundle/docs/README.md").read_text() == "Mine"
        assert Path("bundle/models/model.pt").read_bytes() != old_weights

    edit("inference.json", preprocessing="mine")
    before = files_of("bundle")
    assert "you have edited preprocessing" in export(cli, save_run(), status=2)
    assert files_of("bundle") == before


@pytest.mark.parametrize("failing", [".pt", ".md"])
def test_a_full_disk_leaves_the_old_bundle_or_none(failing, cli, monkeypatch):
    export(cli, save_run())
    before = files_of("bundle")
    other = save_run(seed=1, preprocess={"window": [-500, 500]})
    write = Path.write_bytes

    def write_until_full(path, content):
        if path.suffix == failing:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    for out in "bundle", "new":
        assert "No space left" in export(cli, other, out, status=1)
    assert files_of("bundle") == before and not Path("new").exists()
