"""`export --format onnx`: onnxruntime gives `predict`'s numbers from raw columns."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support.clinics import write_csv

import potluck

PREPARE = {
    "rename": {"max_hr": "pulse"},
    "missing": {"chol": [0, {"above": 900}], "ward": ["unknown"]},
    "recode": {"sex": {"M": 1, "F": 0}, "stage": {"1": "early", "2": "early", "3": "late"}},
    "scale": {"chol": 0.5},
    "where": "pulse > 0",
    "sites": {"north": {"scale": {"chol": 1.25}, "recode": {"pulse": {"70": 71, "71": 70}}}},
}
TASKS = {
    "binary": {"kind": "classification", "label": "ill"},
    "classes": {"kind": "classification", "label": "grade"},
    "labels": {"kind": "classification", "label": ["ill", "tall"]},
    "values": {"kind": "regression", "label": "score"},
}
FEATURES = ["pulse", "chol", "sex", "ward", "stage", "pain", "smoker", "cost", "fixed"]


def people(seed, count=150):
    rng, rows = np.random.default_rng(seed), []
    for _ in range(count):
        pulse, pain = int(rng.normal(70, 6)), int(rng.integers(1, 4))
        ward = str(rng.choice(["ICU", "Day care", "unknown", ""]))
        chol = float(rng.choice([0, 999, *rng.normal(200, 30, 8).round(1)]))
        score = (pulse - 70) / 6 + (ward == "ICU") - (pain == 2) + (chol == 0) + rng.normal(0, 0.3)
        rows.append(
            {"pulse": pulse, "chol": chol, "sex": str(rng.choice(["M", "F", ""])), "ward": ward}
            | {"stage": int(rng.integers(1, 4)), "pain": pain, "fixed": 1}
            | {"smoker": str(rng.choice(["yes", "no"])), "cost": round(rng.lognormal(3, 2), 2)}
            | {"ill": ("no", "yes")[int(score > 0)], "tall": int(rng.integers(2))}
            | {"grade": int(np.digitize(score, [-0.5, 0.5])), "score": round(score, 3)}
        )
    return rows


def run_readme(folder, monkeypatch, **variables):
    """The predictions of the program in the export's README."""
    monkeypatch.chdir(folder)
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], variables)
    return variables["predictions"]


def assert_agree(found, expected):
    assert len(found) >= max(1, len(expected) - 1)
    for name, values in found.items():
        if isinstance(expected[name][0], float):
            np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-5)
            assert np.std(values) > 1e-4
        else:
            assert values.tolist() == expected[name]


@pytest.mark.parametrize(
    ("model", "task"),
    [
        *(("trees", task) for task in TASKS),
        pytest.param("mlp", "binary", marks=pytest.mark.slow),
        pytest.param("linear", "values", marks=pytest.mark.slow),
    ],
)
def test_raw_columns_give_predicts_numbers(cli, tmp_path, monkeypatch, model, task):
    recipe = {
        "rounds": 4,
        "data": {"sites": {"north": str(write_csv(tmp_path / "north.csv", people(0, 300)))}},
        "prepare": PREPARE,
        "task": TASKS[task] | {"features": FEATURES, "categorical": ["pain"]},
        "model": {"name": model},
    }
    potluck.run(recipe, out=tmp_path / "run")
    assert cli("export", "run", "out", "--format", "onnx", "--rows-from", "north").status == 0
    rows = people(1, 60)
    rows[0] |= {"ward": "DAY CARE", "smoker": "True", "sex": "m", "pain": 9, "fixed": 5}
    rows[1] |= {"ward": "Attic", "smoker": "0", "sex": "0.5", "cost": 1e12, "stage": 7}
    rows[2] |= {"pulse": None, "pain": None, "stage": None, "sex": "NA"}
    new = write_csv(tmp_path / "new.csv", rows)
    expected = potluck.predict(tmp_path / "run", new, rows_from="north").to_pydict()
    table = {name: [row[name] for row in rows] for name in FEATURES}
    assert_agree(run_readme(tmp_path / "out", monkeypatch, table=table), expected)
    session = onnxruntime.InferenceSession("model.onnx")
    texts = [i.name for i in session.get_inputs() if i.type == "tensor(string)"]
    assert texts == ["sex", "ward", "smoker"]
    assert (tmp_path / "out" / "MODEL_CARD.md").exists()


@pytest.mark.slow
def test_images_give_predicts_numbers(cli, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for index in range(24):
        (folder := tmp_path / "images" / ("dark", "light")[index % 2]).mkdir(
            parents=True, exist_ok=True
        )
        pixels = rng.integers(0, (120, 256)[index % 2], (30, 40, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    task = {"kind": "classification", "image_size": [16, 20]}
    recipe = {"data": {"path": str(tmp_path / "images")}, "task": task, "model": {"name": "cnn"}}
    potluck.run(recipe, rounds=3, out=tmp_path / "run")
    assert cli("export", "run", "out", "--format", "onnx").status == 0
    rows = json.loads(cli("predict", "run", "images", "--keep", "image", "--json").out)
    images = [
        Image.open(next(tmp_path.glob(f"images/*/{row['image'].split('/')[-1]}"))) for row in rows
    ]
    expected = {name: [row[name] for row in rows] for name in rows[0] if name != "image"}
    assert_agree(run_readme(tmp_path / "out", monkeypatch, images=images), expected)


def test_an_export_starts_no_telemetry(tmp_path):
    """onnxruntime's telemetry shows by the device id that it stores in the home folder."""
    data = {"path": str(write_csv(tmp_path / "north.csv", people(0)))}
    recipe = {"data": data, "task": TASKS["binary"], "model": {"name": "trees"}}
    potluck.run(recipe, rounds=1, out=tmp_path / "run")
    (home := tmp_path / "home").mkdir()
    closed_port = "http://127.0.0.1:1"  # so that a failure sends nothing
    own = {"HOME": str(home), "HTTPS_PROXY": closed_port}
    own |= {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    export = [sys.executable, "-m", "potluck", "export", "run", "out", "--format", "onnx"]
    subprocess.run(export, env=own, cwd=tmp_path, check=True)
    assert (tmp_path / "out" / "model.onnx").exists()
    assert not list(home.rglob("*onnxruntime*"))


def test_an_analysis_has_no_onnx_export(cli, tmp_path):
    data = {"path": str(write_csv(tmp_path / "north.csv", people(0)))}
    task = {"kind": "glm", "label": "score", "features": ["pulse"]}
    potluck.run({"data": data, "task": task}, out=tmp_path / "run")
    done = cli("export", "run", "out", "--format", "onnx")
    assert done.status == 2 and "another kind of model" in done.err
    assert not (tmp_path / "out").exists()
    assert cli("export", "run", "out").status == 0
    assert "pulse" in (tmp_path / "out" / "MODEL_CARD.md").read_text()
