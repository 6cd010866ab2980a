import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from segpilot.files import read_text, write_text

WESTERN = ["données", "Müller", "é", "Größe", "µm", "€", "São", "naïve", "°", "±1", "½"]
OTHER = ["肝臓", "печень", "λ", "→", "Łódź"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_texts_with_odd_names_are_read_as_they_were_written(encoding):
    draw = random.Random(0)
    words = WESTERN if encoding == "cp1252" else WESTERN + OTHER
    for _ in range(200):
        name = draw.choice(["", "_", ", "]).join(draw.sample(words, draw.randint(1, 3)))
        text = draw.choice(["root: {}\n", "image,label\r\na/{0}.nii,b/{0}.nii\r\n", "a: b\n" * 2000 + "{}"]).format(
            name
        )
        Path("text").write_bytes(text.encode(encoding))
        assert read_text(Path("text"), 10**6) == text


@pytest.mark.parametrize("content", [b"\x1f\x8b\x08\x00\x00\x81\x8d", "seed: 1".encode("utf-16-le")])
def test_what_is_not_text_is_refused(content):
    Path("text").write_bytes(content)
    with pytest.raises(ValueError, match="not text"):
        read_text(Path("text"), 100)


def test_an_empty_file_is_empty_text():
    write_text(Path("folder/text"), "")
    assert read_text(Path("folder/text"), 100) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names are always Unicode")
def test_a_file_name_that_the_locale_cannot_spell_gets_a_cure(config):
    Path("data/imagesTr/case0.nii.gz").rename("data/imagesTr/Zoë.nii.gz")
    datalist = Path("data/dataset.json")
    write_text(datalist, datalist.read_text().replace("imagesTr/case0", "imagesTr/Zoë"))
    command = [sys.executable, "-m", "segpilot", "preflight", "--config", config]
    in_ascii = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}

    refused = subprocess.run(command, env=in_ascii, capture_output=True, text=True)
    assert refused.returncode != 0
    assert "PYTHONUTF8=1" in refused.stderr
    assert "Traceback" not in refused.stderr

    cured = subprocess.run(command, env=in_ascii | {"PYTHONUTF8": "1"}, capture_output=True)
    assert cured.returncode == 0
