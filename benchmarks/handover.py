"""Do `evaluate`, real sites and scikit-learn agree, and does ONNX give `predict`'s numbers?

Usage: python benchmarks/handover.py DATA_FOLDER scores|onnx

The folder holds these public data sets:

- heart-disease/processed.*.data: UCI Heart Disease
- adult/adult-train.csv and adult-test.csv: UCI Adult, without a header
- california-housing/housing.csv: the version with ocean_proximity, from github.com/ageron/data
- flowers/photos: TensorFlow's flower photos, with a folder for each kind

`scores` trains on three hospitals as real sites on loopback, and scores the model at the fourth in
three ways. It then cross-validates the same recipe. `onnx` exports six models, and prints the
largest difference from `predict`. The exit status is 1 if any two numbers disagree.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageOps
from sklearn import metrics

import potluck
from potluck.engine.recipes.reading import recipe_from
from potluck.engine.results.models import TrainedModel
from potluck.network.follow_ups import submit_evaluation
from potluck.network.site.owner import SiteOwner, read_datasets

REPOSITORY = Path(__file__).resolve().parents[1]
sys.path.append(str(REPOSITORY / "tests"))

from support.federation import SUBMITTER, USUAL, Federation, taking_turns  # noqa: E402

HEART = REPOSITORY / "examples" / "heart-disease.toml"
ADULT_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "years", "marital", "occupation"),
    *("relationship", "race", "sex", "gain", "loss", "hours", "country", "income"),
]
TOLERANCE = 1e-5
AUC_TOLERANCE = 1e-3  # Potluck's AUC comes from a histogram of scores


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def scores(data, scratch):
    root = {"root": data / "heart-disease"}
    recipe = recipe_from(HEART, {"data": root | {"dataset": "heart"}})
    files = {site: root["root"] / file for site, file in recipe.data.sites.items()}
    with taking_turns():
        federation = Federation(scratch)
        client = federation.sam
        for site, file in files.items():
            if site == "hungary":
                continue
            start_site(federation, site, file, recipe.data.columns)
        federation.wait(run := client.submit(recipe))
        start_site(federation, "hungary", files["hungary"], recipe.data.columns)
        federation.wait(evaluation := submit_evaluation(client, run, "heart", {}))
        model, at_site = federation.pull(run), summary_of(federation.pull(evaluation))
        federation.dismiss()
        federation.stop()
    columns = recipe.data.columns
    on_file = potluck.evaluate(model, files["hungary"], data={"columns": columns})
    predicted = potluck.predict(model, files["hungary"], columns=columns).to_pandas()
    truth = pd.read_csv(files["hungary"], names=columns)["num"] > 0
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted["prediction"]),
        "f1": metrics.f1_score(truth, predicted["prediction"]),
        "auc": metrics.roc_auc_score(truth, predicted["probability_1"]),
        "loss": metrics.log_loss(truth, predicted["probability_1"]),
    }
    agree = at_site.get("intervals") == on_file.get("intervals")
    print(f"Hungary, {len(truth)} rows: on the file, at the real site, by scikit-learn")
    for name, value in expected.items():
        found = on_file["metrics"][name], at_site["metrics"][name]
        interval = at_site.get("intervals", {}).get(name)
        print(f"  {name}: {found[0]:.7f} {found[1]:.7f} {value:.7f}  interval {interval}")
        agree &= np.allclose(found, value, 0, AUC_TOLERANCE if name == "auc" else TOLERANCE)
    for folds in (5, "sites"):
        potluck.run(HEART, data=root, evaluate={"folds": folds}, out=scratch / "folds")
        found = summary_of(scratch / "folds")["folds"]
        each = {f["name"]: (f["rows"], round(f["metrics"]["auc"], 3)) for f in found["folds"]}
        print(f"folds = {folds}: AUC {found['metrics']['auc']:.3f}; rows and AUC of each: {each}")
    return agree


def start_site(federation, site, file, columns):
    owner = SiteOwner(federation.join(site))
    datasets = read_datasets(owner.home, {"train": [f"heart={file}"]}, {"columns": columns}, None)
    owner.add(datasets, {}, {})
    owner.allow(SUBMITTER, None, USUAL, True, None)
    federation.start(site)


def onnx(data, scratch):
    heart_file = data / "heart-disease" / "processed.hungarian.data"
    heart = {"data": {"root": data / "heart-disease"}}
    columns = recipe_from(HEART, heart).data.columns
    adult = {
        "data": {"path": str(data / "adult/adult-train.csv"), "columns": ADULT_COLUMNS},
        "task": {"kind": "classification", "label": "income"},
    }
    housing_file = data / "california-housing/housing.csv"
    housing = {
        "data": {"path": str(housing_file)},
        "task": {"kind": "regression", "label": "median_house_value"},
    }
    adult_test = pd.read_csv(
        data / "adult/adult-test.csv", names=ADULT_COLUMNS, skipinitialspace=True, comment="|"
    )
    tables = {
        "heart, linear": (HEART, heart, pd.read_csv(heart_file, names=columns, na_values="?")),
        "adult, mlp": (adult, {"rounds": 2}, adult_test),
        "adult, trees": (adult, {"rounds": 30, "model": {"name": "trees"}}, adult_test),
        "housing, mlp": (housing, {"rounds": 2}, pd.read_csv(housing_file)),
        "housing, trees": (
            housing,
            {"rounds": 30, "model": {"name": "trees"}},
            pd.read_csv(housing_file),
        ),
    }
    gaps = []
    for name, (recipe, changes, table) in tables.items():
        session = exported(recipe, changes, scratch / name)
        inputs = {
            column.name: table[column.name].fillna("").to_numpy(str)
            if column.type == "tensor(string)"
            else table[column.name].to_numpy(float)
            for column in session.get_inputs()
        }
        gaps.append(compare(name, session, inputs, potluck.predict(scratch / name, table)))
    photos = data / "flowers/photos"
    recipe = {
        "data": {"path": str(photos), "limit": 300},
        "task": {"kind": "classification", "image_size": 32},
        "model": {"name": "cnn"},
    }
    session = exported(recipe, {"rounds": 3}, scratch / "flowers")
    files = sorted(photos.glob("*/*.jpg"))[::10]
    (sample := scratch / "sample").mkdir()
    for number, file in enumerate(files):  # lossless copies, so that both sides see one image
        ImageOps.exif_transpose(Image.open(file)).convert("RGB").save(sample / f"{number:05}.png")
    resized = [
        Image.open(file).resize((32, 32), Image.BILINEAR) for file in sorted(sample.iterdir())
    ]
    inputs = {"image": np.stack(resized).astype(np.float32)}
    gaps.append(
        compare("flowers, cnn", session, inputs, potluck.predict(scratch / "flowers", sample))
    )
    return max(gaps) <= TOLERANCE


def exported(recipe, changes, out):
    potluck.run(recipe, out=out, workers=1, **changes)
    TrainedModel.open(out).export(out / "onnx", format="onnx")
    import onnxruntime  # after the export, which switches its telemetry off

    return onnxruntime.InferenceSession(out / "onnx" / "model.onnx")


def compare(name, session, inputs, predicted):
    """Print and return the largest difference. For values, it is a share of their spread."""
    gap, classes = 0.0, 0
    for output, found in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        expected = predicted[output.name].to_numpy()
        if output.type != "tensor(double)":
            classes += int((found != expected).sum())
        else:
            unit = expected.std() if output.name == "prediction" else 1
            gap = max(gap, np.abs(found - expected).max() / unit)
    print(f"{name}: {len(predicted):,} rows, largest difference {gap:.1e}, other classes {classes}")
    return gap + classes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("part", choices=["scores", "onnx"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measure = {"scores": scores, "onnx": onnx}[arguments.part]
        sys.exit(not measure(arguments.data.resolve(), Path(folder)))
