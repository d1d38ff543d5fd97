"""Convolutions are fused in models however they are written, and every model trains as before."""

import copy

import pytest
import torch
from support import lines, runs
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from potluck.models.networks.lenet import LeNet
from potluck.training.fusion import fuse_convolutions
from potluck.training.pooled_convolution import vector_widths

pytestmark = pytest.mark.skipif(not vector_widths(), reason="needs the extension, and AVX2")


class Net(nn.Module):
    def __init__(self, body, **settings):
        super().__init__()
        self.conv, self.body = nn.Conv2d(4, 4, **{"kernel_size": 3} | settings), body
        nn.init.normal_(self.conv.weight, 0.01, 0.2, torch.Generator().manual_seed(0))

    def forward(self, x):
        return self.body(self.conv, x)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def usual(conv, x):
    return F.max_pool2d(F.relu(conv(x)), 2)


def rectified_by_a_statement(conv, x):
    x = conv(x)
    x.relu_()
    return torch.max_pool2d(x, (2, 2))


def with_a_skip(conv, x):
    x = conv(x).relu()
    return F.max_pool2d(x, 2) + x.mean()


def changing_the_input(conv, x):
    x = x.clone()
    with torch.no_grad():
        y = conv(x)
    x.zero_()
    return F.max_pool2d(y.relu(), 2) * conv.weight.sum() * conv.bias.sum()


FUSED = {
    "functions": Net(usual),
    "pooled first": Net(lambda conv, x: torch.relu(F.max_pool2d(conv(x), 2, 2))),
    "layers": Net(lambda conv, x: nn.MaxPool2d(2)(nn.ReLU(inplace=True)(conv(x)))),
    "in place last": Net(lambda conv, x: F.relu(F.max_pool2d(conv(x), kernel_size=2), True)),
    "a statement": Net(rectified_by_a_statement),
    "view": Net(lambda conv, x: usual(conv, x).view(len(x), -1)),
    "a branch": Net(lambda conv, x: usual(conv, x) if x.sum() > 0 else x),
    "called twice": Net(lambda conv, x: usual(conv, usual(conv, x)), padding="same"),
    "5x5": Net(usual, kernel_size=5, padding=(2, 1), bias=False),
    "even ceil": Net(lambda conv, x: F.max_pool2d(conv(x), 2, ceil_mode=True).relu()),
}
UNFUSED = {
    "a skip": Net(with_a_skip),
    "no relu": Net(lambda conv, x: F.max_pool2d(conv(x), 2)),
    "leaky": Net(lambda conv, x: F.max_pool2d(F.leaky_relu(conv(x)), 2)),
    "overlapping": Net(lambda conv, x: F.max_pool2d(conv(x).relu(), 2, 1)),
    "padded pool": Net(lambda conv, x: F.max_pool2d(conv(x).relu(), 2, padding=1)),
    "pooled twice": Net(lambda conv, x: F.max_pool2d(F.max_pool2d(conv(x), 2), 2).relu()),
    "indices": Net(lambda conv, x: F.max_pool2d(conv(x).relu(), 2, return_indices=True)[0]),
    "odd ceil": Net(lambda conv, x: F.max_pool2d(conv(x[..., 1:]), 2, ceil_mode=True).relu()),
    "own function": Net(lambda conv, x: F.max_pool2d(Doubled.apply(conv(x)).relu(), 2)),
    "changed input": Net(changing_the_input),
    "stride": Net(usual, stride=2),
    "groups": Net(usual, groups=2),
    "dilation": Net(usual, dilation=2),
    "reflection": Net(usual, padding=1, padding_mode="reflect"),
    "oblong": Net(usual, kernel_size=(3, 5)),
}


@pytest.fixture
def x():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return torch.rand(6, 4, 12, 12)


def outcome(model, x):
    output = model(x)
    model.zero_grad()
    output.square().mean().backward()
    assert model.conv.weight.grad.any()
    return output, [parameter.grad for parameter in model.parameters()]


def fused_copy(model, x):
    model = copy.deepcopy(model)
    return model, fuse_convolutions(model, lambda network: network(x[:2]))


def uses_extension(output):
    nodes = [output.grad_fn]
    for node in nodes:
        nodes += [earlier for earlier, _ in node.next_functions if earlier]
    return any("PooledConvolution" in node.name() for node in nodes)


@pytest.mark.parametrize("name", FUSED | UNFUSED)
def test_a_model_gives_the_same_outputs_and_gradients(name, x):
    plain = (FUSED | UNFUSED)[name]
    model, fused = fused_copy(plain, x)
    assert fused == (("conv",) if name in FUSED else ())
    assert uses_extension(model(x)) == (name in FUSED)
    torch.testing.assert_close(outcome(model, x), outcome(plain, x))


@pytest.mark.parametrize("name", [n for n in UNFUSED if n not in ("own function", "changed input")])
def test_a_branch_that_the_trial_did_not_take_is_still_right(name, x):
    plain = Net(usual)
    model, _ = fused_copy(plain, x)
    model.body = plain.body = UNFUSED[name].body
    torch.testing.assert_close(outcome(model, x), outcome(plain, x))


@pytest.mark.parametrize("name", ["own function", "changed input"])
def test_a_branch_that_cannot_be_put_right_fails(name, x):
    model, _ = fused_copy(Net(usual), x)
    model.body = UNFUSED[name].body
    with pytest.raises(RuntimeError, match=r"invalid gradient|in place"):
        outcome(model, x)


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.relu())
    backward = staticmethod(lambda ctx, gradient: gradient)


def pooled(x):
    return F.max_pool2d(x.relu(), 2)


def padded_afterwards(conv, x):
    conv.padding = (1, 1)
    return usual(conv, x)


def dilated_for_one_call(conv, x):
    conv.dilation = (2, 2)
    x = conv(x)
    conv.dilation = (1, 1)
    return pooled(x)


def with_binary_weights(conv, x):
    real, conv.weight.data = conv.weight.data, conv.weight.data.sign()
    x = conv(x)
    conv.weight.data = real
    return pooled(x)


def hooked_in_training(conv, x):
    output = pooled(x := conv(x))
    if conv.training:
        x.register_hook(torch.neg)
    return output


def with_a_scripted_penalty(conv, x):
    script = torch.jit.CompilationUnit("def penalty(x):\n    return x.abs().sum() / 1000\n")
    return pooled(x := conv(x)) + script.penalty(x)


def checkpointed(conv, x):
    return pooled(checkpoint(conv, x.clone().requires_grad_(), use_reentrant=True))


def straight_through(conv, x):
    return F.max_pool2d(StraightThrough.apply(conv(x)), 2)


@pytest.mark.parametrize(
    "body",
    [
        padded_afterwards,
        dilated_for_one_call,
        with_binary_weights,
        hooked_in_training,
        with_a_scripted_penalty,
        checkpointed,
        straight_through,
    ],
)
def test_a_model_with_tricks_of_its_own_trains_as_before(body, x):
    plain = Net(body).eval()
    model, _ = fused_copy(plain, x)
    torch.testing.assert_close(outcome(model.train(), x), outcome(plain.train(), x))


def test_an_output_that_the_model_keeps_can_be_read_after_the_step(x):
    def keeping(conv, x):
        conv.kept = conv(x)
        return pooled(conv.kept)

    model, _ = fused_copy(Net(keeping), x)
    outcome(model, x)
    expected = F.conv2d(x, model.conv.weight, model.conv.bias)
    torch.optim.SGD(model.parameters(), 1).step()
    assert torch.equal(model.conv.kept, expected)


def test_the_trial_changes_neither_the_model_nor_the_random_state(x):
    model = nn.Sequential(Net(usual), nn.BatchNorm2d(4), nn.Dropout()).eval()
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert fuse_convolutions(model, lambda network: network(x)) == ("0.conv",)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert not model.training


def differentiable_gradient(model, x):
    return torch.autograd.grad(model(x).square().mean(), model.conv.weight, create_graph=True)


def vectorized_jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x).sum((1, 2, 3)), x, vectorize=True)


def forward_derivative(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x))).tangent


@pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")
@pytest.mark.parametrize("find", [differentiable_gradient, vectorized_jacobian, forward_derivative])
def test_other_derivatives_of_a_layer_that_is_called_twice(find, x):
    plain = FUSED["called twice"]
    torch.testing.assert_close(find(fused_copy(plain, x)[0], x), find(plain, x))


def test_the_users_evaluate_function_gets_unfused_layers(x):
    def evaluate(model, loader, context):
        return {"plain": float(type(model[0](x)) is torch.Tensor)}

    sites = [TensorDataset(x, torch.arange(6) % 3)]
    result = lines.train(
        LeNet(4, 12, 12, 3), sites, rounds=1, evaluate=evaluate, data={"validation": 0.5}
    )
    assert result.metrics["plain"] == 1


def test_a_copy_of_a_fused_model_uses_its_own_weights(x):
    model, _ = fused_copy(Net(usual), x)
    other = copy.deepcopy(model)
    nn.init.constant_(other.conv.bias, -100)
    assert model(x).any()
    assert not other(x).any()


def test_hooks_threads_and_transforms_get_pytorchs_own_layer(x):
    plain = Net(usual)
    (model, _), seen = fused_copy(plain, x), []
    with model.conv.register_forward_hook(lambda *call: seen.append(call[-1])):
        assert not uses_extension(model(x))
    assert torch.equal(seen[0], plain.conv(x))
    with torch.autocast("cpu"):
        assert torch.equal(model(x), plain(x))
    with torch.inference_mode():
        assert torch.equal(model(x), plain(x))
    assert torch.equal(*(torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in (model, plain)))
    torch.set_num_threads(2)
    assert not uses_extension(model(x))
    torch.set_num_threads(1)


def test_a_run_says_which_path_ran_and_does_not_depend_on_workers(x, tmp_path, monkeypatch):
    start, sites = (
        LeNet(4, 12, 12, 3),
        [TensorDataset(x + n, torch.arange(6) % 3) for n in range(3)],
    )

    def train(name, **options):
        result = lines.train(start, sites, rounds=2, out=tmp_path / name, **options)
        machine = runs.summary(tmp_path / name)["machine"]
        assert not any("forward" in vars(layer) for layer in result.model.modules())
        return result.model.state_dict(), (machine["kernels"], machine["fused_layers"])

    fused, path = train("one", workers=1)
    assert path == (True, ["0", "3"])
    torch.testing.assert_close(train("two", workers=2)[0], fused, rtol=0, atol=0)
    monkeypatch.setenv("POTLUCK_KERNELS", "off")
    unfused, path = train("off")
    assert path == (False, [])
    torch.testing.assert_close(unfused, fused)
