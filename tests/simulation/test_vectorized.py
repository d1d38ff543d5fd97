"""The cohort path gives what the ordinary path gives, or says why it stands aside."""

import random
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import runs
from support.clinics import patients, write_csv
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset, TensorDataset

import potluck
from potluck.simulation.vectorized.convolution import group_channels, grouped_conv2d
from potluck.strategies.fedavg import FedAvg

SIZES = [5, 17, 1, 9, 12, 3, 8, 20]


class Handwritten(nn.Module):
    """A residual, a bare parameter, a layer used twice, a frozen one and a buffer."""

    def __init__(self):
        super().__init__()
        self.first, self.twice = nn.Linear(36, 40, bias=False), nn.Linear(40, 40)
        self.frozen, self.last = nn.Linear(40, 40).requires_grad_(False), nn.Linear(40, 3)
        self.scale = nn.Parameter(torch.ones(40))
        self.register_buffer("centre", torch.randn(36))

    def forward(self, x):
        x = functional.relu(self.first(x.view(x.size(0), -1) - self.centre), inplace=True)
        x = x + self.twice(self.twice(x).tanh()) * self.scale
        return self.last(self.frozen(x))


def stack(*layers):
    return nn.Sequential(nn.Flatten(), *layers)


MODELS = {
    "linear": lambda: stack(nn.Linear(36, 3)),
    "wide": lambda: stack(
        nn.Linear(36, 90), nn.ReLU(inplace=True), nn.Linear(90, 80), nn.GELU(), nn.Linear(80, 3)
    ),
    "normed": lambda: stack(nn.Linear(36, 30), nn.LayerNorm(30), nn.Dropout(0.3), nn.Linear(30, 3)),
    "by line": lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Flatten(), nn.Linear(30, 3)),
    "convolutional": lambda: nn.Sequential(
        *(nn.Conv2d(1, 4, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(4, 6, 2, groups=2), nn.GroupNorm(2, 6), nn.Flatten(), nn.Linear(24, 3)),
    ),
    "handwritten": Handwritten,
}


def weighted_loss(outputs, targets):
    """Not a plain mean over rows."""
    return functional.cross_entropy(outputs, targets, outputs.new_tensor([1.0, 2.0, 0.5]))


def datasets(sizes, dtype=torch.float32):
    rng = torch.Generator().manual_seed(0)
    return [
        TensorDataset(
            torch.randn(n, 1, 6, 6, generator=rng, dtype=dtype),
            torch.randint(3, (n,), generator=rng),
        )
        for n in sizes
    ]


def run(*arguments, out, **more):
    more = {"rounds": 2, "workers": 1, "data": {"validation": 0}, "device": "cpu"} | more
    return potluck.run(*arguments, out=out, **more).summary["machine"]


def assert_paths_agree(folder, *arguments, tolerance=1e-5, **more):
    fast, slow = folder / "cohort", folder / "ordinary"
    machine = run(*arguments, out=fast, **more)
    assert machine["path"] == "cohort", machine["path_reason"]
    assert run(*arguments, out=slow, cohort_path=False, **more)["path"] == "ordinary"
    torch.testing.assert_close(runs.tensors(fast), runs.tensors(slow), rtol=0, atol=tolerance)
    for key in ("bytes_up", "bytes_down"):
        assert runs.summary(fast)[key] == runs.summary(slow)[key]
    close = [
        line | {"value": pytest.approx(line["value"], abs=1e-5)} for line in runs.records(slow)
    ]
    assert runs.records(fast) == close


local_settings = st.builds(
    dict.__or__,
    st.fixed_dictionaries(
        {
            "batch_size": st.integers(1, 12),
            "momentum": st.sampled_from([0, 0.6]),
            "weight_decay": st.sampled_from([0, 0.2]),
            "schedule": st.sampled_from(["constant", "cosine"]),
            "warmup": st.sampled_from([0, 0.3]),
            "clip": st.sampled_from([0, 0.8]),
            "drop_last": st.booleans(),
        }
    ),
    st.sampled_from([{"epochs": 1}, {"epochs": 2}, {"steps": 3}]),
)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.lists(st.integers(1, 14), min_size=8, max_size=11),
    local=local_settings,
    strategy=st.sampled_from(
        [{"name": "fedprox", "mu": 0.7}, {"name": "fedavg"}, {"name": "fedyogi"}]
    ),
    loss=st.sampled_from([None, weighted_loss]),
)
def test_both_paths_give_the_same_weights_losses_and_bytes(name, sizes, local, strategy, loss):
    """In fp64, where no slip can hide in rounding."""
    torch.manual_seed(0)
    model, sites = MODELS[name]().double(), datasets(sizes, torch.float64)
    local = local | {"clip": 0} if "mu" in strategy else local
    chosen = {"local": local, "strategy": strategy | {"sites_per_round": 8}, "loss": loss}
    with tempfile.TemporaryDirectory() as folder, no_warnings_of_falling_back():
        assert_paths_agree(Path(folder), model, sites, tolerance=1e-10, **chosen)


def no_warnings_of_falling_back():
    return mock.patch(
        "potluck.simulation.backends.inprocess.log.warning", side_effect=AssertionError
    )


@pytest.fixture
def table(tmp_path):
    rows = [
        row | {"old": int(row["age"] > 45), "sick": int(row["ill"] == "yes")}
        for row in patients("north")
    ]
    return {
        "path": str(write_csv(tmp_path / "all.csv", rows)),
        "partition": {"by": "quantity", "sites": 9},
    }


@pytest.mark.parametrize(
    "task",
    [
        {"kind": "classification", "label": "ill"},
        {"kind": "classification", "label": ["old", "sick"]},
        {"kind": "regression", "label": "dose"},
    ],
)
def test_built_in_tasks_agree_in_fp32(table, tmp_path, task):
    data = table | {"train_on_validation": task["kind"] == "regression"}
    recipe = {"task": task, "local": {"batch_size": 3}, "strategy": {"name": "fedavgm"}}
    with no_warnings_of_falling_back():
        assert_paths_agree(tmp_path, recipe, data=data)


def test_layers_large_enough_for_the_fast_products_agree_in_fp32(tmp_path):
    hidden = nn.Linear(36, 300), nn.Tanh(), nn.Linear(300, 250), nn.ReLU(inplace=True)
    local = {"batch_size": 7, "momentum": 0.5, "weight_decay": 0.1}
    torch.manual_seed(0)
    with no_warnings_of_falling_back():
        assert_paths_agree(
            tmp_path, stack(*hidden, nn.Linear(250, 3)), datasets(SIZES), local=local
        )


def test_a_narrow_strided_shortcut_does_not_crash_onednn(tmp_path):
    """The largest site's last steps are a convolution of one group."""
    layers = nn.Conv2d(1, 3, 3, padding=8), nn.Conv2d(3, 8, 1, 2), nn.Flatten(), nn.Linear(800, 3)
    local = {"batch_size": 6, "lr": 0.01}
    assert_paths_agree(tmp_path, nn.Sequential(*layers), datasets([*SIZES, 60]), local=local)

    # Only some processors crash. Its outputs show the layout that the convolution had.
    images = group_channels(torch.rand(6, 3, 20, 20), sites=1)
    assert grouped_conv2d(images, torch.rand(1, 8, 3, 1, 1), stride=2).is_contiguous()
    assert not grouped_conv2d(images, torch.rand(1, 8, 3, 1, 1)).is_contiguous()


class Noisy(Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        x, y = self.items[index]
        return x + torch.randn_like(x) * random.random(), y


def test_a_dataset_augments_as_it_would_on_the_ordinary_path(tmp_path):
    sites = list(map(Noisy, datasets(SIZES)))
    assert_paths_agree(tmp_path, MODELS["linear"](), sites, local={"batch_size": 4, "epochs": 2})


class OwnStarts(FedAvg):
    def round(self, state, fed):
        def each(site):
            return {"weights": state.weights * (1 + fed.sites.index(site))}

        out = fed.call(self.train, fed.sample(), send={"weights": state.weights}, each=each)
        return self.update(state, out["delta"])


class Hurried(FedAvg):
    def round(self, state, fed):
        goal = potluck.Goal(samples=16)
        out = fed.call(self.train, fed.sample(), send={"weights": state.weights}, until=goal)
        return self.update(state, out["delta"])


@pytest.mark.parametrize("strategy", [OwnStarts(), Hurried()])
def test_a_strategy_may_still_give_each_site_its_own_weights_or_set_a_goal(tmp_path, strategy):
    chosen = {"strategy": strategy, "local": {"batch_size": 2}}
    assert_paths_agree(tmp_path, MODELS["linear"](), datasets(SIZES), **chosen)


def test_neither_workers_nor_a_restart_change_a_bit(tmp_path):
    arguments = MODELS["wide"](), datasets(SIZES * 10)
    chosen = {"local": {"batch_size": 4, "steps": 3}, "strategy": {"sites_per_round": 70}}
    assert run(*arguments, out=tmp_path / "one", rounds=3, **chosen)["path"] == "cohort"
    run(*arguments, out=tmp_path / "many", rounds=1, workers=2, **chosen)
    run(*arguments, out=tmp_path / "many", rounds=3, workers=3, **chosen)
    assert runs.result(tmp_path / "many") == runs.result(tmp_path / "one")


class Twist(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, x):
        return self.function(self, x)


def twisted(function):
    return stack(nn.Linear(36, 3), Twist(function))


def counting(module, x):
    module.calls += 1
    return x / module.calls


def hooked():
    model = MODELS["linear"]()
    model[1].weight.register_hook(torch.sign)
    model[1].register_forward_hook(lambda module, inputs, outputs: 2 * outputs)
    return model


class Twice(FedAvg):
    def fit(self, site, weights):
        return site.fit(site.fit(weights).weights)


@pytest.mark.parametrize(
    ("model", "more", "reason"),
    [
        (twisted(lambda _, x: x - x.mean(0)), {}, "'mean' does not work on each row alone"),
        (twisted(lambda _, x: x.softmax(0)), {}, "'softmax' does not work on each row alone"),
        (twisted(lambda _, x: x / x.size(0)), {}, "does not work on each row alone"),
        (twisted(lambda _, x: x if x.sum() > 0 else -x), {}, "cannot be traced"),
        (twisted(lambda _, x: x + torch.randn_like(x)), {}, "draws random numbers"),
        (twisted(lambda _, x: x * random.random()), {}, "draws random numbers"),
        (twisted(counting), {}, "keeps count"),
        (
            nn.Sequential(nn.Conv2d(1, 3, 5, padding=60), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            {},
            "large enough to run well alone",
        ),
        (hooked(), {}, "has hooks"),
        (nn.Sequential(nn.BatchNorm2d(1), MODELS["linear"]()), {}, "has batch norm"),
        (None, {"loss": lambda x, y: x.square().mean() * y.max().item()}, "or its loss fails"),
        (None, {"strategy": Twice()}, "does local work of its own"),
        (None, {"strategy": "scaffold"}, "does local work of its own"),
        (None, {"local": {"clip": 1}, "strategy": "fedprox"}, "combined with local.clip"),
        (None, {"local": {"optimizer": "adam"}}, "local.optimizer is set"),
        (None, {"strategy": {"sites_per_round": 3}}, "fewer than 8 sites"),
    ],
)
def test_anything_else_takes_the_ordinary_path_and_says_why(tmp_path, model, more, reason):
    machine = run(model or MODELS["linear"](), datasets(SIZES), out=tmp_path, rounds=1, **more)
    assert machine["path"] == "ordinary"
    assert reason in machine["path_reason"]


@pytest.mark.parametrize(
    ("field", "value", "error", "message"),
    [
        (0, torch.nan, potluck.RunError, "loss became nan at site 'site-4' in round 1"),
        (1, 7, potluck.InputError, "Integer targets are classes from 0"),
    ],
)
def test_a_bad_row_fails_as_on_the_ordinary_path(tmp_path, field, value, error, message):
    sites = datasets([*SIZES[:3], 9, *SIZES[4:]])
    sites[3].tensors[field][-1] = value  # beyond the rows that are tried before training
    with pytest.raises(error, match=message):
        run(MODELS["wide"](), sites, out=tmp_path)
    assert runs.summary(tmp_path)["machine"]["path"] == "cohort"
