"""How sites agree on a table's features, and what leaves them meanwhile."""

import datetime
import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from tasks.harness import Fed, agree, everything, objective, rows

from potluck.core.errors import CellError, InputError
from potluck.tasks.classification import Classification

TASK = Classification(label="y")


def site(origin="a.csv", **columns):
    size = len(next(iter(columns.values())))
    return rows(origin, **columns, y=np.arange(size) % 2)


def features(task=TASK, **sites):
    return {feature.pop("name"): feature for feature in agree(task, **sites)["inputs"]["features"]}


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(size=size)


@pytest.mark.parametrize("mean", [0, 1e9])
def test_scaling_is_that_of_the_pooled_training_rows(mean):
    a, b = mean + noise(40) / 100, mean + noise(25, 1) / 100 + 0.02
    a[3] = np.nan
    other = site(x=[5e12, 1.5])
    found = features(a={"train": site(x=a), "validation": other}, b=site(x=b), c={"test": other})
    pooled = np.concatenate([a, b]) - mean
    assert found["x"]["mean"] - mean == pytest.approx(np.nanmean(pooled), abs=2e-7)
    assert found["x"]["scale"] == pytest.approx(np.nanstd(pooled), rel=1e-9)


def test_encoding_standardises_imputes_and_ignores_unknown_categories():
    train = site(x=[1.0, 3.0] * 5, colour=["red", "Blue"] * 5, same=[0.1] * 10)
    agreed = objective(TASK, a=train)
    new = site(SAME=[0.1, 1.1, None], Colour=[" RED", "green", "blue"], X=["4", "?", "NA"])
    expected = [[2, 0, 1, 0], [0, 0, 0, 0], [0, 1, 0, 0]]  # what never varied stays 0
    examples = pickle.loads(pickle.dumps(agreed.encode(new)))
    np.testing.assert_allclose(everything(examples).inputs, expected, atol=1e-6)


def test_a_long_table_is_scaled_and_encoded_as_a_whole():
    x, z = noise(20_001), 5 + 3 * noise(20_001, 1)
    x[::7] = np.nan
    colour = np.random.default_rng(0).choice(["blue", "red", ""], len(x))
    train = site(x=x, colour=colour, z=z)
    encoded = everything(objective(TASK, a=train).encode(train)).inputs
    scaled = [np.nan_to_num((own - np.nanmean(own)) / np.nanstd(own)) for own in (x, z)]
    expected = np.stack([scaled[0], colour == "blue", colour == "red", scaled[1]], axis=1)
    np.testing.assert_allclose(encoded, expected, atol=1e-6)


def test_order_and_case_of_other_sites_columns_do_not_matter():
    a = site(z=noise(10), k=["u", "v"] * 5)
    plain = agree(TASK, a=a, b=site(z=noise(10, 1), k=["w"] * 10))
    assert agree(TASK, a=a, b=rows(Y=np.arange(10) % 2, K=["w"] * 10, Z=noise(10, 1))) == plain
    assert list(features(a=a)) == ["z", "k"]
    assert list(features(Classification(label="y", features=["K", "z"]), a=a)) == ["K", "z"]


def test_a_column_that_a_site_lacks_is_named():
    with pytest.raises(InputError, match=r"Site 'a' has no column 'z'.*task\.features"):
        agree(TASK, a=site(x=noise(4)), b=site(x=noise(4), z=noise(4)))
    assert list(features(a=site(x=noise(4)), t={"test": site(x=noise(4), z=noise(4))})) == ["x"]


def test_a_column_may_be_empty_at_one_site():
    found = features(a=site(x=[1.0, 3.0], e=pa.nulls(2)), b=site(x=pa.nulls(2), e=pa.nulls(2)))
    assert found == {"x": {"mean": 2, "scale": 1}}


def test_rare_categories_and_single_values_never_leave_a_site():
    a = site(
        job=["nurse"] * 14 + ["astronaut"] * 4 + ["Pilot", "pilot"],
        name=[f"person {number}" for number in range(20)],
        pay=[31337.25, *noise(19)],
    )
    held_out = site(job=["spy"] * 6, name=["somebody"] * 6, pay=noise(6))
    b = site(job=["pilot"] * 5, name=list("vwxyz"), pay=noise(5))
    fed = Fed({"a": {"train": a, "validation": held_out}, "b": b})
    agreed = TASK.agree(fed)
    sent = json.dumps(fed.sent)
    for secret in ("astronaut", "Pilot", "person", "spy", "somebody", "31337.25"):
        assert secret not in sent
    assert agreed["inputs"]["features"][0]["categories"] == ["nurse", "pilot"]


def test_numbers_at_one_site_and_text_at_another_are_categories():
    sites = {"a": site(zip=[10115, 9] * 5), "b": site(zip=["01067", "10115.0", "SW1A"] * 5)}
    assert features(**sites)["zip"]["categories"] == ["9", "10115", "01067", "SW1A"]
    agreed = objective(TASK, **sites)
    assert "both numbers and text" in agreed.warnings()[0]
    assert everything(agreed.encode(site(zip=[10115.0]))).inputs.tolist() == [[0, 1, 0, 0]]


def test_categorical_numbers_match_however_they_are_written():
    task = Classification(label="y", categorical="cp")
    written = site(cp=["1,0", "2.50", "NA"] * 5)
    assert features(task, a=site(cp=[10, 1] * 5), b=written)["cp"] == {
        "categories": ["1", "2.5", "10"]
    }
    assert features(a=site(c=["NA", "EU", "2E1"] * 5))["c"]["categories"] == ["2E1", "EU", "NA"]


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_stray_among_numbers_is_an_error(split):
    doses = [str(number % 7) for number in range(30)]
    splits = {"train": site(dose=doses), split: site(dose=[*doses[:4], "12 mg", "?", *doses])}
    with pytest.raises(CellError, match=r"'12 mg' in row 6 of a.csv.*missing.*categ") as caught:
        agree(TASK, a=splits)
    redacted = pickle.loads(pickle.dumps(caught.value)).redacted
    assert "row 6" in redacted
    assert "mg" not in redacted


def test_an_infinity_is_an_error():
    with pytest.raises(InputError, match=r"'x' is infinite.*rows 3, 4 of a.csv"):
        agree(TASK, a=site(x=[1, np.inf, -np.inf]))


def test_ids_are_left_out_and_measurements_are_not():
    draw = np.random.default_rng(0)
    distinct = draw.choice(5000, 60, replace=False)
    data = site(
        PatientID=distinct,
        counter=draw.permutation(60) + 100,
        card=10**18 + distinct,
        name=[f"n{number}" for number in range(60)],
        day=[datetime.date(2020, 1, 1) + datetime.timedelta(int(days)) for days in distinct],
        lipid=distinct,
        income=distinct * 17,
        ward_id=distinct % 4,
        weight=noise(60),
    )
    assert list(features(a=data)) == ["day", "lipid", "income", "ward_id", "weight"]
    assert len(objective(TASK, a=data).warnings()) == 4
    assert list(features(Classification(label="y", features=["card", "name"]), a=data)) == ["card"]


def test_a_counter_is_still_found_after_its_file_is_divided():
    whole = site(n=np.arange(200), x=noise(200))
    shares = np.random.default_rng(0).permutation(200).reshape(10, 20)
    assert list(features(**{f"s{i}": whole.take(s) for i, s in enumerate(shares)})) == ["x"]


@pytest.mark.parametrize(
    ("settings", "columns", "message"),
    [
        ({}, {"name": list("abcdef")}, "No column is left"),
        ({}, {"x": [[1], [2]]}, "one number or text"),
        ({"categorical": "agee"}, {"age": [1, 2]}, "Did you mean 'age'"),
        ({"image_size": 8}, {"age": [1, 2]}, "no images"),
    ],
)
def test_unusable_inputs_are_refused(settings, columns, message):
    with pytest.raises(InputError, match=message):
        agree(Classification(label="y", **settings), a=site(**columns))


def test_the_label_cannot_be_a_feature():
    with pytest.raises(ValueError, match="is the label"):
        Classification(label="y", features=["x", "Y"])
