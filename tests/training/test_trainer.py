"""Local training, against torch.optim and plain loops."""

import copy
import math
from itertools import chain

import numpy as np
import pytest
import torch
from support import lines, runs
from torch import nn
from torch.utils.data import TensorDataset

import potluck
from potluck.strategies.fedavg import FedAvg


def hooked(**hooks):
    class Hooked(FedAvg):
        def fit(self, site, weights):
            return site.fit(weights, **hooks)

    return Hooked()


def batches_seen(rows, *run_lengths, out=None, **local):
    """The row numbers in each batch at one site, over runs of these numbers of rounds."""
    seen = []

    def record(now):
        seen.append(now.batch.targets.int().tolist())
        return torch.zeros(())

    site = TensorDataset(torch.zeros(rows, 3).double(), torch.arange(rows).double())
    strategy = hooked(extra_loss=record)
    for rounds in run_lengths:
        lines.train(sites=[site], rounds=rounds, local=local, strategy=strategy, out=out)
    return seen


def rows_of(batches):
    return list(chain(*batches))


def test_each_epoch_is_every_row_once_in_a_new_order():
    seen = batches_seen(10, 2, epochs=2, batch_size=4)
    assert list(map(len, seen)) == [4, 4, 2] * 4
    passes = [tuple(rows_of(seen[start : start + 3])) for start in range(0, 12, 3)]
    assert all(sorted(rows) == list(range(10)) for rows in passes)
    assert len(set(passes)) == 4


def test_steps_go_on_where_the_last_round_stopped_and_through_a_restart(tmp_path):
    seen = batches_seen(10, 1, 3, steps=2, batch_size=4, out=tmp_path)
    assert list(map(len, seen)) == [4, 4, 2, 4, 4, 2]
    assert sorted(rows_of(seen[:3])) == sorted(rows_of(seen[3:])) == list(range(10))
    assert seen[:3] != seen[3:]
    assert seen == batches_seen(10, 1, steps=6, batch_size=4)


@pytest.mark.parametrize("work", [{"steps": 4}, {"epochs": 2}])
def test_drop_last_skips_the_short_batch(work, caplog):
    seen = batches_seen(10, 1, batch_size=4, drop_last=True, **work)
    assert list(map(len, seen)) == [4] * 4
    assert len(set(rows_of(seen[:2]))) == 8
    assert "drop_last" not in caplog.text


def test_drop_last_is_ignored_with_a_warning_at_a_site_smaller_than_a_batch(caplog):
    assert list(map(len, batches_seen(3, 1, steps=2, batch_size=4, drop_last=True))) == [3, 3]
    assert "drop_last is ignored" in caplog.text
    assert "site-1" in caplog.text


def at_site_c(local, **settings):
    local = {"epochs": 4} | local
    return lines.slope(lines.train(sites=lines.datasets("c"), rounds=2, local=local, **settings))


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("sgd", torch.optim.SGD, {"lr": 0.1}),
        ("sgd", torch.optim.SGD, {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.3}),
        ("adam", torch.optim.Adam, {}),
        ("adam", torch.optim.Adam, {"lr": 0.1, "weight_decay": 0.3}),
        ("adamw", torch.optim.AdamW, {"lr": 0.1, "weight_decay": 0.3}),
    ],
)
def test_optimisers_match_torch_and_start_afresh_each_round(name, kind, settings):
    expected = lines.plain_loop(lambda parameters: kind(parameters, **settings), [[1] * 4] * 2)
    np.testing.assert_allclose(at_site_c({"optimizer": name, **settings}), expected, rtol=1e-10)


@pytest.mark.parametrize(
    ("local", "shares"),
    [
        ({"schedule": "linear"}, [1 - step / 8 for step in range(8)]),
        ({"schedule": "cosine"}, [math.cos(math.pi * step / 16) ** 2 for step in range(8)]),
        ({"warmup": 0.5}, [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]),
        ({"warmup": 0.5, "schedule": "linear"}, [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]),
    ],
)
def test_a_schedule_spans_the_whole_run(local, shares):
    expected = lines.plain_loop(sgd, [shares[:4], shares[4:]])
    np.testing.assert_allclose(at_site_c(local), expected, rtol=1e-10)


def test_your_own_optimiser_follows_the_schedule():
    def rmsprop(parameters):
        return torch.optim.RMSprop(parameters, lr=0.02)

    expected = lines.plain_loop(rmsprop, np.linspace(1, 1 / 8, 8).reshape(2, 4))
    found = at_site_c({"schedule": "linear"}, optimizer=rmsprop)
    np.testing.assert_allclose(found, expected, rtol=1e-10)


def test_clip_limits_the_norm_of_each_gradient():
    found = at_site_c({"clip": 0.1})
    np.testing.assert_allclose(found, lines.plain_loop(sgd, [[1] * 4] * 2, clip=0.1), rtol=1e-6)
    assert np.linalg.norm(found - lines.START) <= 8 * 0.05 * 0.1


def test_accumulating_uneven_batches_equals_one_large_batch():
    found = at_site_c({"batch_size": 4, "accumulate": 4})  # 14 rows: 4, 4, 4 and 2
    np.testing.assert_allclose(found, lines.plain_loop(sgd, [[1] * 4] * 2), rtol=1e-10)


def test_hooks_add_a_loss_then_edit_gradients_then_follow_the_step(tmp_path):
    numbers = []

    def keep_small(now):
        numbers.append(now.number)
        now.parameters["weight"].clamp_(-0.3, 0.3)

    strategy = hooked(
        extra_loss=lambda now: 1.5 * now.parameters["weight"].square().sum(),
        edit_gradients=lambda now: now.gradients["weight"].mul_(0.5),
        after_step=keep_small,
    )
    found = at_site_c({}, strategy=strategy, out=tmp_path)

    w, losses, (x, y) = lines.START, [], lines.arrays("c")
    for _ in range(8):
        losses.append(np.mean((x @ w - y) ** 2))
        w = np.clip(w - 0.05 * 0.5 * (lines.gradient("c", w) + 3 * w), -0.3, 0.3)
    np.testing.assert_allclose(found, w, rtol=1e-10)
    assert numbers == [0, 1, 2, 3] * 2
    reported = [line["value"] for line in runs.records(tmp_path, split="train", site="c")]
    assert reported == pytest.approx([np.mean(losses[:4]), np.mean(losses[4:])])


@pytest.mark.parametrize(("precision", "half"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_in_half_and_keeps_fp32_weights(precision, half):
    types = set()

    def note_type(now):
        types.add(now.model(now.batch.inputs).dtype)
        return torch.zeros(())

    full, mixed = (
        lines.train(
            lines.line(torch.float32),
            lines.datasets(dtype=torch.float32),
            rounds=4,
            precision=chosen,
            strategy=hooked(extra_loss=note_type),
        )
        for chosen in ("auto", precision)
    )
    assert types == {torch.float32, half}
    assert mixed.model.weight.dtype == torch.float32
    assert 0 < abs(lines.slope(mixed) - lines.slope(full)).max() < 0.005


def test_an_fp16_step_that_overflows_is_skipped_without_spoiling_a_strategy():
    x = torch.full((4, 3), 8.0)
    site = TensorDataset(x, x.sum(dim=1))  # the gradient, 336, overflows until scaled by under 195
    result = lines.train(
        lines.line(torch.float32),
        [site, site],
        rounds=2,
        precision="fp16",
        strategy="scaffold",
        local={"lr": 0.001, "epochs": 12},
    )
    assert lines.slope(result).sum() == pytest.approx(3, abs=0.05)


def test_dropout_is_on_in_training_only_and_draws_from_the_seed():
    def run(seed):
        model = nn.Sequential(nn.Dropout(0.5), lines.line())
        test = lines.datasets("a")["a"]
        return lines.train(model, rounds=2, seed=seed, test=test, evaluate={"every": 1})

    first, again, other = run(0), run(0), run(1)
    assert first.metrics == again.metrics != pytest.approx(other.metrics)
    x, y = lines.datasets("a")["a"].tensors
    assert first.metrics["mse"] == pytest.approx((first.model(x)[:, 0] - y).square().mean().item())


def test_a_loss_that_is_not_finite_names_site_and_round_and_keeps_the_last_good_model(tmp_path):
    class Poisoned(FedAvg):
        def fit(self, site, weights):
            bad = (site.name, site.round) == ("b", 3)
            return site.fit(weights * math.nan if bad else weights)

    with pytest.raises(potluck.RunError, match="nan at site 'b' in round 3"):
        lines.train(rounds=5, strategy=Poisoned(), out=tmp_path)

    summary = runs.summary(tmp_path)
    assert (summary["status"], summary["rounds_done"]) == ("failed", 2)
    assert "site 'b'" in summary["error"]
    torch.testing.assert_close(runs.tensors(tmp_path), lines.train(rounds=2).model.state_dict())
    assert max(line["round"] for line in runs.records(tmp_path)) == 2


def test_weights_that_overflow_on_a_sites_last_step_are_not_committed(tmp_path):
    strategy = hooked(after_step=lambda now: now.parameters["weight"].mul_(math.inf))
    with pytest.raises(potluck.RunError, match=r"finite.* round 1"):
        lines.train(rounds=2, strategy=strategy, out=tmp_path)
    assert runs.tensors(tmp_path)["weight"].isfinite().all()


def test_batch_norm_takes_a_last_batch_of_one_row_with_its_running_statistics():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)).double()
    site = TensorDataset(torch.randn(5, 3).double(), torch.randn(5, 1).double())
    seen = []

    def record(now):
        seen.append((now.batch.inputs, now.batch.targets))
        return torch.zeros(())

    expected = copy.deepcopy(model)
    result = lines.train(
        model,
        [site],
        loss=nn.functional.mse_loss,
        rounds=1,
        local={"batch_size": 4, "epochs": 2, "lr": 0.1},
        strategy=hooked(extra_loss=record),
    )
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for inputs, targets in seen:
        optimizer.zero_grad()
        nn.functional.mse_loss(expected.train(len(inputs) > 1)(inputs), targets).backward()
        optimizer.step()
    assert [len(inputs) for inputs, _ in seen] == [4, 1, 4, 1]
    torch.testing.assert_close(dict(result.model.state_dict()), dict(expected.state_dict()))
