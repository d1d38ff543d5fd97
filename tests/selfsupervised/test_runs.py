"""Whole runs: what they measure, what they leave, and what they refuse."""

import itertools
import json
import logging
import os

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from support import runs
from support.stripes import stripes, write_folder

import potluck
from potluck.core import messages
from potluck.strategies import FedEMA, fedssl
from potluck.tasks import SelfSupervised
from potluck.tasks.selfsupervised import task as task_module

METHODS = ["byol", "simsiam", "simclr", "moco-v1"]
EVERY_KIND = [
    *((method, {"name": "pgfed", "momentum": 0.5, "intake": "fedema"}) for method in METHODS),
    ("byol", {"name": "fedema", "distance": "drift"}),
    ("byol", {"name": "fedssl", "encoder": "target", "predictor": "ema", "keep": 0.5}),
    ("simsiam", {"name": "fedu", "threshold": 0.01}),
    ("moco-v2", {"name": "fedavg"}),
]


def site_states(run):
    newest = (max(folder.iterdir()) for folder in (run / "checkpoints" / "sites").iterdir())
    return list(map(messages.load, newest))


@pytest.mark.skipif(os.name != "posix", reason="worker processes need POSIX")
@pytest.mark.parametrize(("method", "strategy"), EVERY_KIND)
def test_a_run_continued_in_workers_equals_one_in_process(recipe, tmp_path, method, strategy):
    tables = recipe(
        rounds=4,
        task={"method": method},
        strategy=strategy | {"sites_per_round": 2},
        local={"schedule": "constant"},
        data={"test": "test.npz"},
    )
    potluck.run(tables, out=tmp_path / "whole", workers=1, evaluate={"every": 2})
    for rounds in (2, 4):
        potluck.run(tables, out=tmp_path / "parts", workers=2, rounds=rounds, evaluate={"every": 2})
    assert runs.result(tmp_path / "parts") == runs.result(tmp_path / "whole")


def test_each_rule_changes_the_result_and_pgfed_vanishes_with_mu(recipe):
    def kernel(**strategy):
        return potluck.run(recipe(strategy=strategy, local={"optimizer": "sgd"})).model[0].weight

    fedavg, fedema = kernel(), kernel(name="fedema")
    assert torch.equal(kernel(name="fedssl"), fedavg)
    assert torch.equal(kernel(name="fedu", threshold=100), fedavg)
    torch.testing.assert_close(kernel(name="pgfed", intake="fedema", mu=1e-9), fedema)
    others = [
        *(kernel(name="fedssl", encoder=rule) for rule in ("target", "both", "none")),
        kernel(name="fedu", threshold=1e-6),
        kernel(name="pgfed", intake="fedema"),
    ]
    every = torch.stack([fedavg, fedema, *others]).flatten(1)
    assert torch.pdist(every).min() > 1e-4


def test_targets_stay_at_their_sites_and_only_the_encoder_is_saved(recipe, tmp_path):
    potluck.run(recipe(), out=tmp_path / "run")
    shared = messages.load(tmp_path / "run" / "checkpoints" / "round-3.safetensors")["state"]
    parts = {name.partition(".")[0] for name in shared["weights"]}
    assert parts == {"encoder", "projector", "predictor"}
    assert shared["weights"]["encoder.1.num_batches_tracked"].item() == 6
    assert torch.equal(
        runs.tensors(tmp_path / "run")["0.weight"], shared["weights"]["encoder.0.weight"]
    )
    kept = [s["potluck.private"]["target.encoder.0.weight"] for s in site_states(tmp_path / "run")]
    assert torch.pdist(torch.stack(kept).flatten(1)).min() > 0


def test_the_global_encoder_can_be_the_mean_of_the_targets(recipe, tmp_path):
    tables = recipe(strategy={"name": "fedssl", "average": "target"}, data={"validation": 0})
    potluck.run(tables, out=tmp_path / "run")
    states, saved = site_states(tmp_path / "run"), runs.tensors(tmp_path / "run")
    for name in ("0.weight", "1.running_mean"):
        targets = [state["potluck.private"][f"target.encoder.{name}"] for state in states]
        means = [np.average(targets, 0, sizes) for sizes in itertools.permutations([20, 30, 25])]
        assert any(np.allclose(saved[name], mean, atol=1e-6) for mean in means)
    online = torch.stack([state["trained"]["encoder.0.weight"] for state in states])
    assert (online - saved["0.weight"]).flatten(1).norm(dim=1).min() > 1e-3
    with pytest.raises(potluck.InputError, match="lasting target"):
        potluck.run(tables, task={"method": "simsiam"})


@pytest.mark.parametrize("given_as", ["tables", "a name for the intake", "objects"])
def test_a_run_resumes_with_the_first_releases_defaults(recipe, tmp_path, monkeypatch, given_as):
    def run(out, rounds):
        settings = {
            "tables": {"strategy": {"name": "fedema"}},
            "a name for the intake": {"strategy": {"name": "pgfed", "intake": "fedema"}},
            "objects": {"strategy": FedEMA(), "task": SelfSupervised(projector=[8, 4])},
        }[given_as]
        tables = recipe(rounds=rounds, local={"schedule": "constant"}, data={"validation": 0})
        potluck.run(tables | settings, out=tmp_path / out, workers=1)
        return runs.model_bytes(tmp_path / out)

    with monkeypatch.context() as patch:
        patch.setattr(fedssl, "DEFAULT_TAU", 0.7)
        patch.setitem(task_module._METHOD_DEFAULTS, "byol", {"momentum": 0.99})
        patch.delitem(task_module._METHOD_VIEWS, "byol")
        whole = run("whole", 3)
        run("parts", 1)
    run("parts", 2)
    assert run("parts", 3) == whole != run("new", 3)


def test_writing_the_present_default_makes_another_run(recipe, tmp_path):
    potluck.run(recipe(rounds=1, strategy={"name": "fedema", "tau": 0.7}), out=tmp_path / "run")
    with pytest.raises(potluck.InputError, match=r"tau was 0\.7 and is now 0\.25"):
        potluck.run(recipe(strategy={"name": "fedema", "tau": 0.25}), out=tmp_path / "run")


def test_secure_sums_give_the_same_measurements(recipe):
    tables = recipe(rounds=2, strategy={"name": "fedema"}, local={"optimizer": "sgd"})
    secure = potluck.run(tables, aggregation={"secure": True})
    assert secure.metrics == pytest.approx(potluck.run(tables).metrics, rel=1e-2)


def test_training_improves_the_matching_loss(recipe, tmp_path):
    settings = {"local": {"steps": 15, "lr": 0.02}, "evaluate": {"rounds": [0]}}
    task = {"method": "simclr", "temperature": 0.2, "augment": {"crop": 0.9, "jitter": 0}}
    potluck.run(recipe(task=task, **settings), out=tmp_path / "run")
    first, last = runs.records(tmp_path / "run", split="validation", site=None, metric="loss")
    assert last["value"] < first["value"] - 0.3


@pytest.fixture
def noise(tmp_path, recipe):
    """Random images and labels, so that a score depends on every detail of the vote."""
    rng, drawn = np.random.default_rng(0), {}
    for name in ("north", "south", "west", "test"):
        drawn[name] = (
            rng.integers(256, size=(60, 8, 8, 3), dtype=np.uint8),
            rng.integers(3, size=60),
        )
        np.savez(tmp_path / "data" / f"{name}.npz", x=drawn[name][0], y=drawn[name][1])
    return drawn


def neighbours(model, *parts):
    pixels, labels = map(np.concatenate, zip(*parts, strict=True))
    voter = KNeighborsClassifier(3, metric="cosine", weights=lambda d: np.exp((1 - d) / 0.1))
    return voter.fit(embed(model, pixels), labels)


def embed(model, pixels):
    return model(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255).detach().numpy()


def test_the_bank_of_a_common_test_a_sites_own_and_a_site_that_only_tests(recipe, noise):
    pixels, labels = noise["test"]
    for test, banks in [("test.npz", ["north", "south", "west"]), ({"west": "test.npz"}, ["west"])]:
        run = potluck.run(recipe(data={"test": test, "validation": 0}))
        voter = neighbours(run.model, *map(noise.get, banks))
        assert run.metrics["knn_accuracy"] == voter.score(embed(run.model, pixels), labels)
    run = potluck.run(recipe(data={"test": {"east": "test.npz"}}))
    left_out = neighbours(run.model, noise["test"]).predict(None)
    assert run.metrics["knn_accuracy"] == (left_out == labels).mean()


def test_an_unseen_sites_images_are_not_in_the_common_bank(recipe, noise):
    pixels, labels = noise["test"]
    tables = recipe(data={"test": "test.npz", "validation": 0}, evaluate={"unseen": ["west"]})
    run = potluck.run(tables, task={"method": "simclr"})
    found = embed(run.model, pixels)
    seen, everyone = (
        neighbours(run.model, *map(noise.get, names)).score(found, labels)
        for names in (["north", "south"], ["north", "south", "west"])
    )
    assert run.metrics["knn_accuracy"] == seen != everyone


def test_baselines_are_scored_like_the_federation(recipe, noise):
    frozen = {"model": {"name": "mlp"}, "local": {"lr": 1e-12}}
    run = potluck.run(recipe(**frozen), baselines=True)
    pooled = run.summary["baselines"]["pooled"]
    assert pooled["knn_accuracy"] == run.metrics["knn_accuracy"]


def test_folders_without_labels_and_with_unreadable_images(recipe, tmp_path, cli, caplog):
    write_folder(tmp_path / "data" / "flat", 12, labelled=False)
    whole = (tmp_path / "data" / "flat" / "000.png").read_bytes()
    (tmp_path / "data" / "flat" / "cut.png").write_bytes(whole[:100])
    (tmp_path / "data" / "flat" / "text.jpg").write_text("no image")
    tables = recipe(data={"sites": None, "path": "flat"})
    with caplog.at_level(logging.WARNING):
        run = potluck.run(tables, out=tmp_path / "run")
    assert run.summary["sites"]["site-1"]["dropped_rows"] == run.summary["dropped_rows"] == 2
    assert all(words in caplog.text for words in ("2 of 14 images", "cut.png", "text.jpg"))
    assert run.metrics.keys() == {"loss", "spread"}
    with pytest.raises(potluck.InputError, match=r"cut\.png.*truncated"):
        potluck.run(tables, data={"unusable": "error"})

    write_folder(tmp_path / "new", 3, labelled=False)
    assert cli("predict", "run", "new", "--keep", "image", "--out", "new.parquet").status == 0
    table = pq.read_table(tmp_path / "new.parquet")
    assert table.column_names == ["image", *(f"embedding_{at}" for at in range(16))]
    found = np.stack(table.columns[1:], axis=1)
    np.testing.assert_allclose(found, embed(run.model, stripes(3)[0]), atol=1e-6)


def test_init_drafts_a_recipe_for_images_without_labels(cli, tmp_path):
    write_folder(tmp_path / "scans", 24, labelled=False)
    assert cli("init", "scans").status == 0
    checked = cli("check", "recipe.toml")
    assert (checked.status, "byol" in checked.out) == (0, True)


def test_collapse_is_warned_of_once(recipe, tmp_path, caplog):
    blind = "\n    def forward(self, x):\n        return super().forward(0 * x)\n"
    with caplog.at_level(logging.WARNING):
        assert "warnings" not in potluck.run(recipe(local={"steps": 10})).summary
        with (tmp_path / "data" / "net.py").open("a") as file:
            file.write(blind)
        summary = potluck.run(recipe(evaluate={"every": 1})).summary
    assert caplog.text.count("collapsed") == 1
    assert "collapsed" in json.dumps(summary["warnings"])


SAME_VIEWS = {"crop": 1, "flip": 0, "jitter": 0, "grey": 0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"local": {"batch_size": 1}}, "batch_size cannot be 1"),
        ({"data": {"limit": 2}}, "these sites train on one: north"),
        ({"task": {"augment": SAME_VIEWS}}, "both views of an image are the same"),
        ({"task": {"momentum": 1}}, "task.momentum"),
        ({"task": {"temperature": 0.1}}, "byol has no temperature"),
        ({"task": {"label": "kind"}}, "no site has a column 'kind'"),
        ({"task": {"features": "label"}}, "needs images"),
        ({"model": {"name": "linear"}}, "no features"),
        ({"model": {"head": []}}, "for a task with labels"),
        ({"strategy": {"name": "fedema", "tau": 0}}, "strategy.tau"),
        ({"strategy": {"name": "fedema", "tau": 0.5, "scaler": 1}}, "one of tau and scaler"),
        ({"strategy": {"name": "fedssl", "keep": 0.5}}, "need each other"),
        ({"strategy": {"name": "fedu"}, "task": {"method": "simclr"}}, "predictor, and simclr"),
        (
            {"strategy": {"name": "fedssl", "encoder": "both"}, "task": {"method": "moco-v2"}},
            "lasting target",
        ),
        ({"strategy": {"name": "pgfed", "intake": "fedma"}}, "Did you mean 'fedema'"),
        ({"strategy": {"name": "pgfed", "intake": {"name": "fedu", "tau": 1}}}, "intake.tau"),
    ],
)
def test_settings_that_cannot_work_are_refused(recipe, tmp_path, changes, message):
    with pytest.raises(potluck.InputError, match=message):
        potluck.run(recipe(**changes), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("strategy", [{"name": "fedema"}, {"name": "pgfed", "intake": "fedu"}])
def test_an_intake_rule_is_refused_for_other_tasks(clinics, strategy):
    with pytest.raises(potluck.InputError, match=r'is for task\.kind = "self-supervised"'):
        potluck.run(clinics, strategy=strategy)
