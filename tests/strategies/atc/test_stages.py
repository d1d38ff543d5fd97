"""What goes to and from the sites in each stage, seen by a federation that listens in."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import runs
from support.atc import PUBLIC, settings

import potluck
from potluck.core import messages
from potluck.engine.rounds import planning
from potluck.engine.sites import runtime
from potluck.strategies.atc import strategy as strategy_module
from potluck.strategies.atc.mixing import ATCMixing, mix_hidden_states
from potluck.strategies.atc.settings import ContrastSettings
from potluck.strategies.atc.strategy import ATC
from potluck.strategies.atc.synthetic import public_passages

SITES = ["answers", "colours-1", "colours-2", "east", "west"]


def watch(recipe, out, chosen, absent=None, kind=ATC, spoil=None, **more):
    """Each call by round and step, and the state after each round. `absent` has the sites that do
    not answer such a call, and `spoil` may change an outcome."""
    calls, states = {}, {}

    class Listening:
        def __init__(self, fed):
            self.fed = fed

        def __getattr__(self, name):
            return getattr(self.fed, name)

        def call(self, step, sites, send=None, each=None):
            key = self.fed.round, step.__name__
            sent = {site: (send or {}) | (each(site) if each else {}) for site in sites}
            present = [site for site in sites if site not in (absent or {}).get(key, ())]
            out = self.fed.call(step, present, send=send, each=each)
            calls[key] = SimpleNamespace(sent=sent, out=out)
            return spoil(key, out) if spoil else out

    class Watched(kind):
        def round(self, state, fed):
            states[fed.round] = super().round(state, Listening(fed))
            return states[fed.round]

    strategy = Watched(**chosen["strategy"])
    potluck.run(recipe, out=out, workers=1, **chosen | {"strategy": strategy} | more)
    return SimpleNamespace(calls=calls, states=states, out=out)


def flat(weights):
    return np.concatenate([weights[name].double().flatten() for name in sorted(weights)])


def parts(weights):
    return {name.partition(".")[0] for name in weights}


def found(run, name):
    return json.loads((run.out / "findings" / f"{name}.json").read_text())


def assert_moved_by_mix(run, round, step, site, kin, discarded=()):
    call = run.calls[round, step]
    before, counts = call.sent[site]["weights"], [call.out["examples"][peer] for peer in kin]
    deltas = [flat(call.out["delta"][peer]) * (peer not in discarded) for peer in kin]
    change = np.average(deltas, axis=0, weights=counts)
    after = run.states[round].models[site].only(before)
    np.testing.assert_allclose(flat(after), flat(before) + change, atol=1e-6)


@pytest.fixture(scope="module")
def whole(recipe):
    chosen = settings(assign={"rounds": 3, "clusters": 2, "steps": 1}) | {"rounds": 5}
    return watch(recipe, recipe.parent / "whole", chosen)


def test_assign_gives_all_one_task_and_moves_each_model_with_its_cluster(whole):
    rounds = found(whole, "clusters")
    shared = {"masked-lm": {"encoder", "mlm"}, "denoising": {"encoder", "decoder", "output"}}

    assert rounds[0]["task"] == "masked-lm"
    assert {entry["task"] for entry in rounds} == set(shared)
    for round, entry in enumerate(rounds, 1):
        call = whole.calls[round, "pretrain"]
        assert {sent["task"] for sent in call.sent.values()} == {entry["task"]}
        assert len(entry["clusters"]) == 2
        assert sorted(site for cluster in entry["clusters"] for site in cluster) == SITES
        assert max(call.out["examples"].values()) == 4  # one batch, by assign.steps
        for cluster in entry["clusters"]:
            for site in cluster:
                delta = call.out["delta"][site]
                assert parts(name for name in delta if delta[name].any()) == shared[entry["task"]]
                assert_moved_by_mix(whole, round, "pretrain", site, cluster)


def test_contrast_starts_from_assign_and_then_shares_only_the_encoder(whole):
    for site in SITES:
        assigned, sent = whole.states[3].models[site], whole.calls[4, "prepare"].sent[site]
        given = sent["weights"] | sent["briefing"]["decoder"]
        assert parts(given) == {"encoder", "decoder", "output"}
        np.testing.assert_array_equal(flat(given), flat(assigned.only(given)))
        assert parts(whole.calls[4, "train"].out["delta"][site]) == {"encoder"}

    # Two sites have the same summaries just where they took over the same decoder.
    call = whole.calls[4, "prepare"]
    summaries = call.out["summaries"]
    decoders = {site: flat(sent["briefing"]["decoder"]) for site, sent in call.sent.items()}
    pairs = [(a, b) for a in SITES for b in SITES if a < b]
    same = [np.array_equal(decoders[a], decoders[b]) for a, b in pairs]
    assert [torch.equal(summaries[a], summaries[b]) for a, b in pairs] == same
    assert set(same) == {True, False}


def test_the_synthetic_set_is_the_mean_encoders_reading_of_public_text_and_is_sent_once(
    whole, bert
):
    import transformers

    briefed = [key for key, call in whole.calls.items() if "briefing" in call.sent["east"]]
    synthetic = whole.calls[4, "prepare"].sent["east"]["briefing"]["synthetic"]
    models = whole.states[3].models.values()
    encoder = transformers.AutoModel.from_pretrained(bert, add_pooling_layer=False)
    mean = {
        name: torch.stack([model[f"encoder.{name}"] for model in models]).mean(0)
        for name in encoder.state_dict()
    }
    encoder.load_state_dict(mean)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    ids = tokenizer(PUBLIC[2], truncation=True, max_length=12, return_tensors="pt")["input_ids"]

    assert briefed == [(4, "prepare")]
    assert torch.equal(synthetic["tokens"][2], ids[0])
    expected = encoder(ids).last_hidden_state[0]
    torch.testing.assert_close(synthetic["hidden"][2], expected, atol=1e-4, rtol=0)


def test_neighbours_are_the_nearest_half_and_the_next_rounds_positives(whole):
    deltas = {site: flat(d) for site, d in whole.calls[4, "train"].out["delta"].items()}
    units = {site: delta / np.linalg.norm(delta) for site, delta in deltas.items()}
    summaries = whole.calls[5, "prepare"].out["summaries"]
    for site in SITES:
        order = sorted(SITES, key=lambda peer, site=site: -units[site] @ units[peer])
        distances = {peer: 1 - units[site] @ units[peer] for peer in order[1:3]}
        assert found(whole, "neighbours")[0]["neighbours"][site] == pytest.approx(distances, 1e-3)
        assert_moved_by_mix(whole, 4, "train", site, order[:3])
        sent = whole.calls[5, "train"].sent[site]
        torch.testing.assert_close(sent["near"], (summaries[order[1]] + summaries[order[2]]) / 2)
        assert torch.equal(sent["far"], torch.stack([summaries[peer] for peer in order[3:]]))
    logged = runs.records(whole.out, metric="contrastive_loss")
    assert sorted((line["round"], line["site"]) for line in logged) == [(5, s) for s in SITES]


def test_a_site_with_an_untrained_decoder_moves_no_encoder_in_its_own_first_two_rounds(
    recipe, tmp_path
):
    chosen = settings(assign=False, contrast={"loss": False}, outsiders=1) | {"rounds": 3}
    run = watch(recipe, tmp_path, chosen, {(1, "train"): ["west"]}, local={"steps": 1})

    for round, discarded in enumerate((["east"], ["east", "west"], ["west"]), 1):
        deltas = run.calls[round, "train"].out["delta"]
        assert all(abs(flat(delta)).max() > 1e-3 for delta in deltas.values())
        for site in deltas:
            assert_moved_by_mix(run, round, "train", site, list(deltas), discarded)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["turned off", "t5", "begun by the first release"])
def test_no_update_is_discarded_without_a_warm_up(recipe, tmp_path, monkeypatch, case):
    from text.tiny import write_model

    chosen = settings(assign=False, contrast={"loss": False}, outsiders=1) | {"rounds": 2}
    if case == "turned off":
        chosen["strategy"]["contrast"]["decoder_warmup"] = 0
    elif case == "t5":
        chosen["model"] = {"name": write_model("t5", tmp_path / "t5")}
    else:
        with monkeypatch.context() as released:
            released.setattr(strategy_module, "start_warmup", lambda state, *_: state)
            watch(recipe, tmp_path / "run", chosen | {"rounds": 1})
    run = watch(recipe, tmp_path / "run", chosen)

    assert_moved_by_mix(run, 2, "train", "east", SITES)


def test_the_loss_trains_decoders_and_leaves_a_classifier_as_it_was(recipe, tmp_path):
    local = {"clip": 0}  # which would tie all gradients together
    for name, loss in (("with", True), ("without", False)):
        chosen = settings(assign=False, contrast={"loss": loss}) | {"rounds": 2}
        run = watch(recipe, tmp_path / name, chosen, local=local)
        assert ((2, "prepare") in run.calls) == loss

    def moved(site, tensor):
        one, other = (runs.tensors(tmp_path / name / "sites", site) for name in ("with", "without"))
        return not torch.equal(one[tensor], other[tensor])

    assert moved("east", "decoder.bert.embeddings.position_embeddings.weight")
    assert not moved("colours-1", "classifier.weight")


def test_vanilla_is_fedavg(recipe, tmp_path):
    common = {
        "rounds": 2,
        "local": {"optimizer": "sgd", "steps": None, "epochs": 1, "batch_size": 99},
    }
    vanilla = settings(assign=False, contrast=False) | common
    potluck.run(recipe, out=tmp_path / "vanilla", workers=1, **vanilla)
    potluck.run(recipe, out=tmp_path / "fedavg", workers=1, **vanilla | {"strategy": "fedavg"})

    for which in ("model", "sites/east"):
        ours, theirs = (runs.tensors(tmp_path / name, which) for name in ("vanilla", "fedavg"))
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
    assert not (tmp_path / "vanilla" / "findings").exists()


def test_sites_that_drop_out_or_send_nonsense_are_left_alone_and_catch_up(recipe, tmp_path, caplog):
    absent = {
        (1, "pretrain"): ["east"],
        (2, "pretrain"): ["west"],
        (3, "prepare"): ["east"],
        (4, "prepare"): ["colours-1"],
    }

    def spoil(key, out):
        if key != (3, "train"):
            return out
        return replace(out, fields=out.fields | {"delta": {**out["delta"], "west": torch.zeros(3)}})

    run = watch(recipe, tmp_path, settings(contrast={"neighbours": 2}), absent, spoil=spoil)
    states, calls = run.states, run.calls

    assert "east" not in states[1].models
    assert states[3].models["east"] is states[2].models["east"]
    assert states[3].models["west"] is states[1].models["west"]
    assert "site 'west' is left out: its delta does not fit" in caplog.text
    assert "east" not in calls[3, "train"].sent
    assert [site for site, sent in calls[4, "prepare"].sent.items() if "briefing" in sent] == [
        "east"
    ]
    assert set(found(run, "neighbours")[0]["neighbours"]) == {"colours-1", "colours-2", "answers"}
    assert not any("near" in sent for sent in calls[4, "train"].sent.values())  # too few are left
    assert set(found(run, "neighbours")[1]["neighbours"]) == set(SITES) - {"colours-1"}


def test_a_site_that_only_took_part_in_assign_is_named(recipe, tmp_path, caplog):
    chosen = settings(assign={"rounds": 1, "tasks": "masked-lm"}, contrast={"loss": False})
    watch(recipe, tmp_path, chosen | {"rounds": 2}, {(2, "train"): ["east"]})
    assert "no round had trained their own task: east." in caplog.text


@pytest.mark.slow
def test_a_run_from_a_published_checkpoint_briefs_its_sites_anew(recipe, tmp_path):
    chosen, repo = settings(assign={"rounds": 1, "tasks": "denoising"}), str(tmp_path / "hub")
    first = watch(recipe, tmp_path / "first", chosen | {"rounds": 2}, hub={"repo": repo})
    published = messages.load(tmp_path / "hub" / "1.2.0" / "state.safetensors")["state"]
    later = watch(recipe, tmp_path / "later", chosen | {"rounds": 3}, hub={"start": repo})

    assert published["synthetic"] is None  # under atc-mixing, it is the sites' own text
    for site in SITES:
        sent = later.calls[3, "prepare"].sent[site]
        np.testing.assert_array_equal(flat(sent["weights"]), flat(first.states[2].models[site]))
        np.testing.assert_array_equal(
            flat(sent["briefing"]["decoder"]), flat(first.states[1].spare)
        )
    assert len(runs.records(later.out, metric="contrastive_loss")) == len(SITES)


@pytest.mark.slow
def test_a_site_that_is_briefed_again_keeps_its_own_decoder(recipe, tmp_path):
    class Forgetful(ATC):
        def round(self, state, fed):
            return super().round(state.replace(briefed=[]), fed)

    chosen = settings(assign={"rounds": 1, "tasks": "denoising"}, contrast=False) | {"rounds": 3}
    for kind in (ATC, Forgetful):
        run = watch(recipe, tmp_path / kind.__name__, chosen, kind=kind)
    once, twice = (runs.tensors(tmp_path / name, "sites/east") for name in ("ATC", "Forgetful"))

    assert run.calls[3, "average"].sent["east"]["briefing"]["decoder"]
    torch.testing.assert_close(once, twice, atol=0, rtol=0)


def test_without_contrast_the_models_of_assign_are_averaged(recipe, tmp_path):
    run = watch(recipe, tmp_path, settings(assign={"rounds": 1}, contrast=False) | {"rounds": 2})
    call = run.calls[2, "average"]
    rows = [call.out.weights[site] for site in SITES]
    starts = [flat(call.sent[site]["weights"]) for site in SITES]
    expected = np.average(starts, axis=0, weights=rows) + flat(call.out["delta"])

    assert len({start.tobytes() for start in starts}) == 3
    np.testing.assert_allclose(flat(run.states[2].weights), expected, atol=1e-6)
    assert not run.states[2].models


def test_t5_with_sampling_compression_and_an_unseen_site(recipe, tmp_path):
    from text.tiny import write_model

    model = {"name": write_model("t5", tmp_path / "t5")}
    chosen = settings(assign={"rounds": 3}, sites_per_round=3)
    chosen |= {"rounds": 5, "compression": {"method": "int8"}}
    evaluate = {"rounds": [], "unseen": ["colours-2"]}
    run = watch(recipe, tmp_path / "run", chosen, model=model, evaluate=evaluate)

    assert len({entry["task"] for entry in found(run, "clusters")}) == 2
    for round in (4, 5):
        cohort = list(run.calls[round, "prepare"].sent)
        assert (len(cohort), list(run.calls[round, "train"].sent)) == (3, cohort)
    assert not any("colours-2" in call.sent for call in run.calls.values())
    assert list(runs.summary(run.out)["unseen"]["sites"]) == ["colours-2"]


def test_an_unseen_site_trains_on_from_the_mean_decoder_of_assign(recipe, tmp_path):
    chosen = settings(assign={"rounds": 1, "tasks": "denoising", "lr": 0.05}, contrast=False)
    chosen |= {"rounds": 2, "evaluate": {"rounds": [], "unseen": ["west"]}}
    run = watch(recipe, tmp_path, chosen, local={"lr": 1e-4})
    name = "decoder.bert.embeddings.position_embeddings.weight"
    inside = name.replace("bert.", "")
    initial = run.calls[1, "pretrain"].sent["east"]["weights"][inside]
    assigned = torch.stack([model[inside] for model in run.states[1].models.values()]).mean(0)
    own = runs.tensors(tmp_path, "sites/west")[name]

    assert 0 < (own - assigned).abs().max() < 1e-3 < 0.01 < (own - initial).abs().max()


@pytest.mark.slow
def test_an_unseen_site_that_lacks_the_step_for_that_decoder_starts_without_it(
    recipe, tmp_path, monkeypatch
):
    """Every site here is like one of the first release, which has no `start_private_parts`."""
    monkeypatch.setattr(runtime, "start_private_parts", runtime.fit_private_parts)
    monkeypatch.setattr(planning, "older_sites", lambda counted: SITES)
    chosen = settings(assign={"rounds": 1, "tasks": "denoising", "lr": 0.05}, contrast=False)
    chosen |= {"rounds": 2, "evaluate": {"rounds": [], "unseen": ["west"]}}
    run = watch(recipe, tmp_path, chosen, local={"lr": 1e-4})
    name = "decoder.bert.embeddings.position_embeddings.weight"
    initial = run.calls[1, "pretrain"].sent["east"]["weights"][name.replace("bert.", "")]
    summary = runs.summary(tmp_path)

    assert 0 < (runs.tensors(tmp_path, "sites/west")[name] - initial).abs().max() < 1e-3
    assert list(summary["unseen"]["sites"]) == ["west"]
    assert "began the run with an older Potluck: west. So their private" in str(summary["warnings"])


def test_a_mixed_record_is_half_its_primary_site():
    states = [torch.full((2, 1, 1), value) for value in (8.0, 4.0, 0.0)]
    assert mix_hidden_states(states, [0, 2], 0.5).flatten().tolist() == [5, 3]


def test_mixing_makes_the_synthetic_set_of_the_sites_own_states(recipe, tmp_path):
    chosen = settings("atc-mixing", assign={"rounds": 1}, contrast={"public": None}, primary=1.0)
    run = watch(recipe, tmp_path, chosen | {"rounds": 3}, kind=ATCMixing)
    revealed, synthetic = run.calls[2, "reveal"].out["hidden"], run.states[3].synthetic
    smallest = min(site["train_rows"] for site in runs.summary(tmp_path)["sites"].values())

    assert [key for key in run.calls if key[1] == "reveal"] == [(2, "reveal")]
    assert synthetic["tokens"].shape == (smallest, 12)
    for record, hidden in enumerate(synthetic["hidden"]):
        assert any(torch.equal(hidden, own[record]) for own in revealed.values())
    assert runs.records(tmp_path, metric="contrastive_loss")


def test_records_come_from_all_through_a_file(tmp_path):
    (tmp_path / "public.csv").write_text(
        "n,line\n" + "".join(f"{n},{f'w{n} ' * 16}\n" for n in range(50))
    )
    chosen = ContrastSettings(public="public.csv", column="line", records=5, max_length=8)
    assert public_passages(chosen, tmp_path) == [" ".join([f"w{n}"] * 8) for n in range(0, 50, 10)]
