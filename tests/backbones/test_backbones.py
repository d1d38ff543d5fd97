"""Pretrained models of images: frozen, with LoRA or trained in full, and their exports."""

import json
import re
import shutil
import sys
import tomllib
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from backbones import tiny
from PIL import Image
from safetensors.torch import load_file, save_file
from support.federation import SUBMITTER, USUAL, Federation, taking_turns
from support.runs import summary, without_report  # noqa: F401

import potluck
from potluck.core.errors import InputError, RunError
from potluck.core.weights import Weights
from potluck.engine.recipes.reading import recipe_from
from potluck.engine.results.models import TrainedModel
from potluck.models.backbones.loader import BackboneNetwork
from potluck.network.site.owner import SiteOwner, read_datasets
from potluck.protections.lora import average_products

slow = pytest.mark.slow
FROZEN, LORA = {"freeze": True}, {"lora": {"rank": 2}}


def run(tables, out):
    return potluck.run(tables, out=out, workers=1)


def follow_readme(folder, image, **names):
    """Run the code in an export's README on one image, and return its variables."""
    code = re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    assert "potluck" not in code
    with chdir(folder), mock.patch("sys.path", [str(folder), *sys.path]):
        other = sys.modules.pop("network", None)  # the folder of tests has the same name
        try:
            exec(code.replace("image.jpg", str(image)), names)
        finally:
            sys.modules.pop("network", None)
            sys.modules.update({"network": other} if other else {})
    return names


def predicted(model, folder):
    """Potluck's probabilities for the first blue image of a folder."""
    row = potluck.predict(model, folder).to_pylist()[0]
    return [row[f"probability_{name}"] for name in tiny.COLOURS]


@pytest.mark.parametrize(
    ("kind", "model", "task"),
    [
        ("dinov2", FROZEN, {}),
        ("vit", LORA, {"image_size": [40, 48]}),
        ("resnet", {}, {"augment": True}),
        pytest.param("resnet", LORA, {}, marks=slow),
        pytest.param("resnet", FROZEN, {"augment": True}, marks=slow),
        pytest.param("timm", FROZEN, {}, marks=slow),
        pytest.param("timm", LORA, {"image_size": 40}, marks=slow),
    ],
)
def test_it_learns_and_its_export_agrees(kind, model, task, tables, colours, tmp_path):
    local = {"lr": 0.01, "epochs": 4} if kind != "timm" else {"epochs": 2}
    local["optimizer"] = "adamw"
    result = run(tables(kind, model=model, task=task, local=local), tmp_path / "run")
    assert result.metrics["accuracy"] > 0.8
    scored = potluck.evaluate(tmp_path / "run", colours / "test")
    assert scored["metrics"]["loss"] == pytest.approx(result.metrics["loss"], rel=1e-3, abs=1e-6)

    expected = np.log(predicted(tmp_path / "run", colours / "test"))
    for merge in {False, "lora" in model}:
        TrainedModel.open(tmp_path / "run").export(export := tmp_path / str(merge), merge)
        assert (export / "adapter_config.json").exists() == ("lora" in model and not merge)
        outputs = follow_readme(export, colours / "test/blue/0.png")["outputs"]
        assert outputs.log_softmax(1)[0].tolist() == pytest.approx(expected, abs=2e-4)
        assert np.log(predicted(export, colours / "test")) == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet"])
def test_a_frozen_model_sees_what_its_own_processor_gives(kind, tables, colours, tmp_path):
    base = (recipe := tables(kind, model=FROZEN, rounds=1))["model"]["name"]
    head = run(recipe, tmp_path / "run").model.state_dict()
    model = transformers.AutoModelForImageClassification.from_pretrained(
        base, num_labels=3, ignore_mismatched_sizes=True
    )
    head = {name[6:]: tensor for name, tensor in head.items() if "classifier" in name}
    model.load_state_dict(model.state_dict() | head)
    image = Image.open(colours / "test/blue/0.png")
    inputs = transformers.AutoImageProcessor.from_pretrained(base)(image, return_tensors="pt")
    expected = model(**inputs).logits.softmax(1)[0].tolist()
    assert predicted(tmp_path / "run", colours / "test") == pytest.approx(expected, abs=1e-5)


@slow
def test_timm_weights_give_the_features_of_another_resnet(tables, colours, tmp_path):
    network = run(tables("timm", model=FROZEN, rounds=1), tmp_path / "run").model
    network.model.fc = torch.nn.Identity()
    pixels = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(own)[:, None, None] for own in ([0.5, 0.4, 0.3], [0.2, 0.3, 0.4]))
    expected = tiny.transformers_resnet18()((pixels - mean) / std).pooler_output.flatten(1)
    torch.testing.assert_close(network(pixels), expected, atol=1e-4, rtol=1e-4)
    inputs = TrainedModel.open(tmp_path / "run").card["agreed"]["inputs"]
    assert inputs["resize"] == {"to": 40, "filter": "bicubic"} and inputs["height"] == 32


def test_features_are_computed_once_and_only_the_head_travels(tables, tmp_path, feature_cache):
    recipe = tables("resnet", model=FROZEN, rounds=3)
    forward = mock.patch.object(
        BackboneNetwork, "forward", autospec=True, side_effect=BackboneNetwork.forward
    )
    with forward as calls:
        first = run(recipe, tmp_path / "first")
        assert sum(len(call.args[1]) for call in calls.call_args_list) == 36
        calls.reset_mock()
        min(feature_cache.iterdir()).write_bytes(b"damaged")
        second = run(recipe, tmp_path / "second")
        assert calls.call_count == 1
    assert second.metrics == first.metrics
    head_bytes = 4 * 3 * (32 + 1)
    assert first.summary["bytes_up"] < 3 * 2 * 2 * head_bytes


@slow
def test_spawned_workers_compute_the_same_features(tables):
    recipe = tables("vit", model=FROZEN, rounds=3, threads=2)  # threads rule out forking
    assert potluck.run(recipe, workers=2).metrics == run(recipe, None).metrics


@slow
def test_record_privacy_covers_a_frozen_model_with_batch_norm(tables, tmp_path):
    privacy = {"unit": "record", "epsilon": 8, "delta": 1e-3}
    result = run(tables("resnet", model=FROZEN, privacy=privacy), tmp_path / "run")
    assert result.model.model.classifier[1].weight.abs().max() > 0


def test_adapters_of_convolutions_average_by_their_products():
    torch.manual_seed(0)
    a, b = "c.lora_A.weight", "c.lora_B.weight"
    start = Weights({a: torch.randn(2, 3, 3, 3), b: torch.zeros(5, 2, 1, 1)})
    deltas = [Weights({a: torch.randn(2, 3, 3, 3), b: torch.randn(5, 2, 1, 1)}) for _ in range(2)]

    def product(weights):
        return weights[b].flatten(1) @ weights[a].flatten(1)

    u, values, vh = torch.linalg.svd(sum(product(start + delta) for delta in deltas) / 2)
    found = product(start + average_products(start, deltas, [0.5, 0.5]))
    torch.testing.assert_close(found, u[:, :2] * values[:2] @ vh[:2], atol=1e-4, rtol=1e-4)


@slow
def test_regression_from_a_table_of_paths(tables, colours, tmp_path):
    shutil.copytree(colours / "north", tmp_path / "north")
    lines = [
        f"{path.relative_to(tmp_path).as_posix()},{tiny.COLOURS[path.parent.name][1] + 0.5}"
        for path in sorted(tmp_path.glob("north/*/*.png"))
    ]
    (tmp_path / "rows.csv").write_text("\n".join(["file,green", *lines]))
    recipe = tables("vit", model=FROZEN, local={"lr": 0.03, "epochs": 15})
    recipe["data"] = {"root": str(tmp_path), "sites": {"a": "rows.csv"}, "validation": 0}
    recipe["task"] = {"kind": "regression", "image": "file", "label": "green"}
    run(recipe, tmp_path / "run")
    (values,) = potluck.predict(tmp_path / "run", tmp_path / "rows.csv").to_pydict().values()
    assert values == pytest.approx([60.5] * 4 + [190.5] * 4 + [50.5] * 4, abs=20)


@pytest.mark.parametrize(("kind", "model"), [("vit", {}), pytest.param("resnet", LORA, marks=slow)])
def test_self_supervision_goes_on_from_it_and_a_probe_from_that(
    kind, model, tables, colours, tmp_path
):
    task = {"kind": "self-supervised", "projector": [16, 8]}
    recipe = tables(kind, task=task, model=model, local={"lr": 1e-3})
    run(recipe, tmp_path / "run")
    TrainedModel.open(tmp_path / "run").export(export := tmp_path / "export", "lora" in model)
    features = list(potluck.predict(export, colours / "test").to_pylist()[0].values())
    outputs = follow_readme(export, colours / "test/blue/0.png")["outputs"]
    assert outputs[0].tolist() == pytest.approx(features[-outputs.shape[1] :], abs=1e-4)
    before = load_file(Path(recipe["model"]["name"], "model.safetensors"))
    after = load_file(export / "model.safetensors")
    assert 0 < max((after[name] - before[name]).abs().max() for name in after) < 0.05

    probe = tables(kind, model={"name": str(export)} | FROZEN, local={"lr": 0.1, "epochs": 4})
    assert run(probe, tmp_path / "probe").metrics["accuracy"] > 0.8
    with pytest.raises(InputError, match='as in "RUN/model"'):
        run(tables(None, model={"init": str(tmp_path / "run")}), tmp_path / "init")


def test_a_stored_head_is_kept_only_for_the_same_labels(tables, tmp_path):
    still = {"local": {"lr": 1e-9}, "rounds": 1}
    assert run(tables("vit", **still), tmp_path / "new").metrics["loss"] == pytest.approx(np.log(3))
    first = run(tables("vit", local={"lr": 0.01}), tmp_path / "first")
    again = run(tables("vit", model={"name": str(tmp_path / "first/model")}, **still), None)
    assert again.metrics["loss"] == pytest.approx(first.metrics["loss"], rel=1e-4)


def test_augmentation_changes_only_training_images_and_repeats(tables, tmp_path):
    seen = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Conv2d) and module.in_channels == 3:
            seen.append((module.training, inputs[0].clone()))

    def images(**task):
        seen.clear()
        with torch.nn.modules.module.register_module_forward_pre_hook(record):
            run(tables(None, rounds=1, task={"image_size": 16, **task}), None)
        return [torch.cat([x for mode, x in seen if mode is wanted]) for wanted in (True, False)]

    plain, plain_held_out = images(augment=False)
    mirrored, held_out = images(augment={"crop": 1, "flip": 1, "jitter": 0})
    torch.testing.assert_close(mirrored, plain.flip(3))
    assert torch.equal(held_out, plain_held_out)
    assert torch.equal(changed := images(augment=True)[0], images(augment=True)[0])
    assert not torch.allclose(changed, plain, atol=0.01)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (None, {"model": {"name": "resnet81"}}, "Did you mean 'resnet18'"),
        (None, {"model": FROZEN}, "freeze needs trained weights"),
        ("vit", {"model": FROZEN | LORA}, "Remove one of lora and freeze"),
        ("vit", {"model": FROZEN | {"pretrained": False}}, "would freeze random weights"),
        ("vit", {"model": {"head": [8]}}, "head is one linear layer"),
        ("vit", {"model": LORA | {"quantize": "nf4"}}, "only for models of text"),
        ("vit", {"model": {"args": {"hidden_size": 8}}}, "has no weights that fit"),
        ("vit", {"task": {"image_size": 4}}, "cannot take images of 4 by 4 pixels"),
        ("vit", {"task": {"text": "image", "augment": True}}, "only for images"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, changes, message, tables):
    with pytest.raises(InputError, match=message):
        run(tables(kind, **changes), None)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("config.json", {"model_type": "bert"}, "a bert model, which cannot classify images"),
        ("config.json", {"architecture": "vit_tiny", "pretrained_cfg": {}}, "timm's vit_tiny"),
        ("preprocessor_config.json", {"image_processor_type": "MobileViTImageProcessor"}, "lacks"),
        ("preprocessor_config.json", None, "Cannot load the model"),
        ("model.safetensors", None, "Cannot load the model"),
    ],
)
def test_unsuitable_files_are_explained(file, contents, message, tables, tiny_backbone, tmp_path):
    base = shutil.copytree(tiny_backbone("vit"), tmp_path / "base")
    (base / file).write_text(json.dumps(contents)) if contents else (base / file).unlink()
    with pytest.raises(InputError, match=message):
        run(tables("vit", model={"name": str(base)}), None)


def test_init_gives_photographs_a_frozen_backbone(cli, colours, tmp_path):
    def written(folder, *options):
        assert cli("init", folder, "--out", "r.toml", *options).status == 0
        recipe = tomllib.loads((tmp_path / "r.toml").read_text())
        (tmp_path / "r.toml").unlink()
        return recipe

    photos = tiny.write_images(tmp_path / "photos", 0, each=2, side=100)
    assert written(photos)["model"] == {"name": "facebook/dinov2-small", "freeze": True}
    assert written(photos, "--set", "model.name=cnn")["model"] == {"name": "cnn"}
    own = written(photos, "--set", "model.name=timm/resnet50.a1_in1k")
    assert "freeze" not in own["model"] and own["local"]["optimizer"] == "adamw"
    assert written(colours / "north")["model"] == {"name": "lenet"}


def test_a_frozen_models_rate_follows_its_optimiser(tables):
    def rate(**changes):
        return recipe_from(tables("vit", model=FROZEN, **changes), {}).local.lr

    assert rate() == 0.5
    assert rate(local={"optimizer": "adam"}) == rate(task={"kind": "regression"}) == 0.001


def test_an_mlp_on_photographs_is_warned_of(tables):
    recipe = tables(None, rounds=1, model={"name": "mlp", "hidden": 2}, task={"image_size": 96})
    assert any("weights for every pixel" in text for text in run(recipe, None).summary["warnings"])


@slow
def test_onnx_export_agrees(tables, colours, tmp_path):
    run(tables("dinov2", model=FROZEN), tmp_path / "run")
    TrainedModel.open(tmp_path / "run").export(tmp_path / "onnx", format="onnx")
    images = [Image.open(colours / "test/blue/0.png")]
    found = follow_readme(tmp_path / "onnx", "", images=images)["predictions"]
    probabilities = [found[f"probability_{name}"][0] for name in tiny.COLOURS]
    assert probabilities == pytest.approx(predicted(tmp_path / "run", colours / "test"), abs=1e-5)


@slow
def test_real_sites_must_allow_the_same_base(tables, tiny_backbone, colours, tmp_path, cli):
    for name in ("base", "copy"):
        shutil.copytree(tiny_backbone("resnet"), tmp_path / name)
    recipe = tables("resnet", model={"name": str(tmp_path / "base")} | FROZEN)
    recipe["data"] |= {"validation": 0.25}
    del recipe["data"]["test"]
    simulated = run(recipe, tmp_path / "run")
    data = {"root": str(tmp_path), "dataset": "colours", "validation": 0.25}
    real = recipe_from(recipe | {"data": data}, {})
    with taking_turns():
        federation = Federation(tmp_path, models={"base": tmp_path / "base"})
        try:
            owners = {site: SiteOwner(federation.join(site)) for site in ("north", "south")}
            for site, owner in owners.items():
                rows = read_datasets(owner.home, {"train": [f"colours={colours / site}"]}, {}, None)
                owner.add(rows, {"base": tmp_path / "base"} if site == "north" else {}, {})
                owner.allow(SUBMITTER, None, USUAL, site == "north", None)
            submitted = federation.sam.submit(real)
            home = ("--home", federation.home("south").path)
            shown = cli("site", "pending", *home)
            assert "potluck site add --model base" in shown.out + shown.err
            assert cli("site", "add", "--model", f"base={tmp_path / 'copy'}", *home).status == 0
            shown = " ".join(cli("site", "pending", *home).out.split())
            assert "starts from the pretrained model 'base'" in shown and "its features" in shown
            owners["south"].allow(SUBMITTER, None, USUAL, True, None)
            for site in owners:
                federation.start(site)
            federation.wait(submitted)
            pulled = federation.pull(submitted)
            assert summary(pulled)["metrics"] == pytest.approx(simulated.metrics, rel=1e-5)
            expected = predicted(tmp_path / "run", colours / "test")
            assert predicted(pulled, colours / "test") == pytest.approx(expected, abs=1e-5)

            tensors = load_file(file := tmp_path / "copy/model.safetensors")
            save_file({name: tensor + 1 for name, tensor in tensors.items()}, file)
            federation.wait(submitted := federation.sam.submit(real), "failed")
            told = str(federation.status(submitted))
            assert "south" in told and "has other weights than the run's base model" in told
        finally:
            federation.dismiss()
            federation.stop()
    with pytest.raises(RunError, match="has other weights"):
        run(recipe | {"model": recipe["model"] | {"base_sha256": "0" * 64}}, None)


@slow
@pytest.mark.download
def test_a_model_from_the_hub_is_pinned_to_its_commit(tables, tmp_path):
    from huggingface_hub import hf_hub_download

    name = "timm/resnet18.a1_in1k"
    recipe = tables(None, model={"name": name} | FROZEN, local={"epochs": 5})
    assert run(recipe, tmp_path / "run").metrics["accuracy"] > 0.8
    agreed = TrainedModel.open(tmp_path / "run").card["agreed"]
    commit = Path(hf_hub_download(name, "config.json")).parent.name
    assert agreed["(frozen base)"]["commit"] == commit
    assert agreed["inputs"]["resize"] == {"to": 235, "filter": "bicubic"}
