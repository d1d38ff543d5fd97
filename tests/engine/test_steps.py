"""What a strategy's author can count on, and is told when a step breaks the rules."""

import numpy as np
import pytest
from promises.names import members
from support import hard_strategies, lines, runs

import potluck
from potluck import Gather, Mean, Reply


def strategy_of(work, seen=None):
    """A strategy whose round is one call of `work(site, weights)`, which gives a `value`."""

    class OneCall(potluck.Strategy):
        def round(self, state, fed):
            out = fed.call(self.work, fed.sample(), send={"weights": state.weights})
            if seen is not None:
                seen.append(dict(out["value"]))
            return state

        @potluck.step(value=Gather())
        def work(self, site, weights):
            return work(site, weights)

    return OneCall


def test_a_payload_for_each_site_and_several_uploads_match_numpy():
    common, own = lines.START, dict.fromkeys(lines.SIZES, lines.START)
    for _ in range(3):
        starts = {site: (common + own[site]) / 2 for site in own}
        own = {site: w - 0.05 * lines.gradient(site, w) for site, w in starts.items()}
        common = np.average(list(own.values()), axis=0, weights=list(lines.SIZES.values()))
    result = lines.train(rounds=3, strategy=hard_strategies.Personal())
    np.testing.assert_allclose(lines.slope(result), common, rtol=1e-10)


def test_a_sites_own_payload_is_made_only_when_its_turn_comes():
    events = []

    class Lazy(potluck.Strategy):
        def round(self, state, fed):
            fed.call(self.work, fed.sample(), each=lambda site: events.append(site) or {})
            return state

        @potluck.step()
        def work(self, site):
            events.append(site.name.upper())
            return Reply()

    lines.train(rounds=1, strategy=Lazy())
    assert "".join(events) == "aAbBcC"


def test_site_state_is_private_and_lasts_through_absences_and_restarts(tmp_path):
    def note_round(site, weights):
        site.state["rounds"] = [*site.state.get("rounds", []), site.round]
        return Reply(value=site.state["rounds"])

    seen = []
    strategy = strategy_of(note_round, seen)(sites_per_round=1)
    for rounds in (4, 12):
        lines.train(rounds=rounds, strategy=strategy, out=tmp_path)

    visits = {site: [] for site in lines.SIZES}
    for number, replies in enumerate(seen, start=1):
        ((site, remembered),) = replies.items()
        visits[site].append(number)
        assert remembered == visits[site]
    assert len(seen) == 12
    assert all(visits.values())
    assert len(list(tmp_path.glob("checkpoints/sites/*/*"))) <= 2 * len(visits)


def test_randomness_depends_on_seed_round_site_and_purpose_alone():
    def draws(sites, seed=0):
        def draw(site, weights):
            return Reply(value=[site.rng(purpose).random() for purpose in "xy"])

        seen = []
        strategy = strategy_of(draw, seen)()
        lines.train(sites=lines.datasets(sites), rounds=2, seed=seed, strategy=strategy)
        return seen

    everyone = draws("abc")
    assert len({n for replies in everyone for pair in replies.values() for n in pair}) == 12
    assert draws("c") == [{"c": replies["c"]} for replies in everyone] != draws("c", seed=1)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda site, weights: {"value": 1}, "must return a Reply with: value"),
        (lambda site, weights: Reply(value=1, rows=2), "must return a Reply with: value"),
        (lambda site, weights: Reply(value=object()), "This object is none of them"),
        (lambda site, weights: Reply(value=1, weight=-1), "weight cannot be -1"),
        (lambda site, weights: Reply(value=weights["weight"].zero_()), "changed a tensor"),
    ],
)
def test_a_step_that_breaks_a_rule_is_told_which(work, message):
    with pytest.raises(potluck.RunError, match=f"Site 'a' failed in round 1.*{message}"):
        lines.train(rounds=1, strategy=strategy_of(work)())


@pytest.mark.parametrize("slip", [lambda: potluck.step(value=Mean), lambda: potluck.step(print)])
def test_missing_brackets_are_refused_where_they_are_written(slip):
    with pytest.raises(TypeError, match=r"@step\(delta=Mean\(\)\)"):
        slip()


def test_state_that_cannot_be_saved_names_the_site():
    def keep_an_object(site, weights):
        site.state["thing"] = object()
        return Reply(value=1)

    with pytest.raises(potluck.RunError, match=r"Site 'a' failed in round 1.*none of them"):
        lines.train(rounds=1, strategy=strategy_of(keep_an_object)())


@pytest.mark.parametrize(
    ("play", "message"),
    [
        (lambda self, state, fed: None, "must return the new State"),
        (lambda self, state, fed: fed.call(self.round, fed.sample()), "marked with @step"),
        (lambda self, state, fed: fed.call(self.work, "a"), "list of different sites"),
        (lambda self, state, fed: fed.call(self.work, ["a", "a"]), "list of different sites"),
    ],
)
def test_a_round_that_breaks_a_rule_fails_the_run(tmp_path, play, message):
    class Careless(potluck.Strategy):
        def round(self, state, fed):
            return play(self, state, fed)

        @potluck.step(value=Mean())
        def work(self, site):
            return Reply(value=1)

    with pytest.raises((potluck.RunError, TypeError, ValueError), match=message):
        lines.train(rounds=1, strategy=Careless(), out=tmp_path)
    assert runs.summary(tmp_path)["status"] == "failed"


def test_a_strategy_logs_numbers_and_leaves_findings(tmp_path):
    class Observant(potluck.Strategy):
        def start(self, weights):
            return potluck.State(weights, last=None)

        def round(self, state, fed):
            fed.log("half", fed.round / 2)
            fed.log("rank", 7, site=fed.sites[0])
            return state.replace(last=fed.round)

        def findings(self, state):
            return {"last": {"round": state.last}}

    lines.train(rounds=2, strategy=Observant(), out=tmp_path)
    assert [line["value"] for line in runs.records(tmp_path, metric="half", site=None)] == [0.5, 1]
    assert len(runs.records(tmp_path, metric="rank", site=next(iter(lines.SIZES)))) == 2
    assert (tmp_path / "findings" / "last.json").read_text() == '{"round": 2}'


def test_all_names_but_the_promised_ones_are_free_for_a_strategy():
    named = {name for name in vars(potluck.Strategy) if not name.startswith(("__", "_abc"))}
    assert named - {"model_config"} <= {member.name for member in members(potluck.Strategy)}

    class Busy(strategy_of(lambda site, weights: Reply(value=1))):
        calls: int = 0
        files: int = 2
        exposes: str = "nothing"

    assert "nothing" not in lines.train(rounds=1, strategy=Busy()).summary["sent"]
    with pytest.raises(TypeError, match=r"Late\.start would hide a method of Strategy"):

        class Late(Busy):
            start: int = 3
