"""Forwards of many kinds: each must compute what it did, and be fused exactly where that is safe."""

import random
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint  # noqa: F401 - the forwards below use it

import syncnorm
from tests.conversion.models import assert_same, images, scramble, with_twin

FLAG = True
LOG = []


class Nothing(nn.Module):
    def forward(self, x):
        return None


class Appends(nn.Module):
    def forward(self, x, found):
        found.append(x.sin())
        return x


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class Doubles(nn.ReLU):
    def forward(self, x):
        return 2 * super().forward(x)


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.bn, self.bn2 = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
        self.conv = nn.Conv2d(3, 3, 1, bias=False)
        self.relu, self.relu_ = nn.ReLU(), nn.ReLU(inplace=True)
        self.leaky, self.relu6, self.doubles = nn.LeakyReLU(0.3), nn.ReLU6(), Doubles()
        self.same, self.empty = nn.Identity(), nn.Sequential()
        self.projection = nn.Sequential(nn.AvgPool2d(1), nn.Conv2d(3, 3, 1))
        self.tail = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.BatchNorm2d(3))
        self.stack = nn.ModuleList([nn.BatchNorm2d(3), nn.BatchNorm2d(3)])
        self.nothing, self.appends, self.counts = Nothing(), Appends(), Counts()
        self.gain = nn.Parameter(torch.ones(3, 1, 1))
        self.function, self.absent, self.steps = F.relu, None, 0

    def helper(self, x, extra=None):
        return self.relu(self.bn(x) if extra is None else self.bn(x) + extra)

    @property
    def maybe(self):
        return None


def model_of(body):
    """A module with this forward. Semicolons and newlines both separate statements."""
    scope = {}
    exec("def forward(self, x):\n " + body.replace("\n", "\n "), globals(), scope)
    return scramble(type("Model", (Parts,), scope)())


RELU, ADD, LEAKY, PLAIN = "relu", "add, relu", "leaky_relu", ""

FUSED = {
    "return self.relu(self.bn(x))": [RELU],
    "return self.relu_(self.bn(x))": [RELU],
    "return F.relu(self.bn(x), inplace=True)": [RELU],
    "return torch.relu(self.bn(x))": [RELU],
    "return torch.nn.functional.relu_(self.bn(x))": [RELU],
    "return self.bn(x).relu()": [RELU],
    "return self.bn(x).relu_()": [RELU],
    "return self.function(self.bn(x))": [RELU],
    "return self.leaky(self.bn(x))": [LEAKY],
    "return F.leaky_relu(self.bn(x))": [LEAKY],
    "return F.leaky_relu(self.bn(x), negative_slope=-2)": [LEAKY],
    "return self.relu(self.same(self.bn(x)))": [RELU],
    "return self.relu(self.tail(x))": [RELU],
    "return self.relu(self.bn(x) + x)": [ADD],
    "return self.relu(x + self.bn(x))": [ADD],
    "return self.leaky(torch.add(self.bn(x), x))": ["add, leaky_relu"],
    "return self.bn(x).add_(x).relu_()": [ADD],
    "y = self.bn(x); y += self.empty(x); return self.relu_(y)": [ADD],
    "return self.relu(self.bn(x) + self.projection(x))": [ADD],
    "return self.relu(self.bn(x) + F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0)))": [ADD],
    "y = self.bn(x); y += self.tail(x); return self.relu_(y)": [PLAIN, ADD],
    "return self.relu(self.bn(x)), self.bn(x), self.relu(self.bn(x) + x)": [RELU, PLAIN, ADD],
    "return self.helper(x), self.helper(x, extra=None)": [RELU, RELU],
    "for layer in self.stack: x = F.relu(layer(x))\nreturn x": [RELU, RELU],
    "return torch.cat([self.stack[i](x).relu() for i in range(len(self.stack))], 1)": [RELU, RELU],
    "n, c, h, w = x.shape; return {'y': [self.bn(x).relu().view(n, c * h, w)]}": [RELU],
    "return F.dropout(self.relu(self.bn(x)), 0.5, self.training) * self.gain": [RELU],
    "return self.bn(x).relu() + torch.rand(1)": [RELU],
    "y = x; y *= 2; return self.bn(x).relu()": [RELU],
    "x[0] = 1; return self.bn(x).relu()": [RELU],
    "y = x * 1; shape = y.shape; y.unsqueeze_(0); return self.bn(x).relu().view(shape)": [RELU],
    "return self.bn(x).relu() if isinstance(x, torch.Tensor) else None": [RELU],
    "return self.bn(x).relu() if self.absent is None and FLAG else None": [RELU],
    "return self.bn(x).relu() if getattr(self, 'missing', 1) and hasattr(self, 'gain') else None": [RELU],
    "return self.bn(x).relu() if self.tail and not self.empty else None": [RELU],
    "extra = getattr(self, 'missing', None); return self.bn(x).relu() if extra is None else None": [RELU],
    "conv = self.conv; return None if conv is None else conv(self.bn(x).relu())": [RELU],
    "y = self.counts(x); return self.bn(y).relu() * self.counts.calls": [RELU],
    "return checkpoint(self.conv, self.bn(x).relu(), use_reentrant=False)": [RELU],
}

UNFUSED = [
    # Not the pattern.
    "return self.relu6(self.bn(x))",
    "return self.doubles(self.bn(x))",
    "return self.bn(x) + x",
    "return self.relu(self.bn(x) + 1)",
    "return self.relu(self.bn(x) - x)",
    "return self.relu(torch.add(self.bn(x), x, alpha=2))",
    "y = self.bn(x); return self.relu(y + y)",
    "return F.leaky_relu(self.bn(x), x.size(0))",
    # Something else sees a value that fusion would never make.
    "y = self.bn(x); return self.relu(y), y",
    "y = self.bn(x); self.relu_(y); return y",
    "y = self.bn(x) + x; return self.relu(y), y",
    "y = kept = self.bn(x); y += x; return self.relu(y), kept",
    "y = x * 1; x += self.bn(y); return self.relu(x)",
    "y = x * 1; view = y[0]; y += self.bn(x); return self.relu(y), view",
    "y = self.bn(x); z = y + x.cos().mul_(2); return self.relu(z)",
    # The add is not elementwise between equals, which only the running model can tell.
    "return self.relu(self.bn(x) + self.gain)",
    "y = x.mean(0); return self.relu(self.bn(x) + y)",
    "y = x.expand(2, -1, -1, -1, -1); return self.relu(self.bn(x) + y)",
    "y = x.float(); return self.relu(self.bn(x) + y)",
    "y = x.size(0); return self.relu(self.bn(x) + y)",
    "y = x.contiguous(memory_format=torch.channels_last); return self.relu(y + self.bn(x))",
    # A trace would miss or freeze something.
    "return self.bn(x).relu() if x.sum() > 0 else -self.bn(x).relu()",
    "y = self.nothing(x); return self.bn(x).relu() * (2 if y is None else 3)",
    "x2 = x; x = self.nothing(x); return self.bn(x2).relu() * (2 if x is None else 3)",
    "return self.helper(x, self.nothing(x))",
    "y = self.nothing(x) if FLAG else self.conv; return self.bn(x).relu() * (2 if y is None else 3)",
    "y = getattr(self, 'maybe', None); return self.bn(x).relu() * (2 if y is None else 3)",
    "parts = []; parts += self.bn(x).relu().chunk(2); return parts",
    "return self.bn(x).relu() * (2 if x.grad_fn is None else 3)",
    "return self.bn(x).relu() * (2 if self.maybe is None else 3)",
    "return self.bn(x).relu() * (2 if self.conv(x) is x else 3)",
    "return self.bn(x).relu() * (2 if isinstance(x + 1, torch.Tensor) else 3)",
    "return self.bn(x).relu() * (2 if type(x) == torch.Tensor else 3)",
    "return self.bn(x).relu() * (2 if hasattr(x, 'tensors') else 3)",
    "return self.bn(x).relu() * (2 if x.dtype in {torch.float64} else 3)",
    "return self.bn(x).relu() * (2 if torch.is_grad_enabled() else 3)",
    "return self.bn(x).relu() * len(f'{x.dtype}')",
    "return self.bn(x).relu() * sum(1 for row in x)",
    "self.steps += 1; return self.bn(x).relu() * self.steps",
    "self.counts(x); return self.bn(x).relu() * (2 if self.counts.calls == 1 else 3)",
    "found = []; return self.appends(self.bn(x).relu(), found), found",
    "with torch.no_grad(): y = x * 2\nreturn self.bn(x).relu() * y",
    "try: x = x.view(7)\nexcept RuntimeError: pass\nreturn self.bn(x).relu()",
    "import math; return self.bn(x).relu() * math.pi",
    "return checkpoint(lambda y: self.conv(y), self.bn(x).relu(), use_reentrant=False)",
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("body", "calls"), [*FUSED.items(), *((body, [PLAIN]) for body in UNFUSED)])
def test_a_forward(body, calls):
    model, twin = with_twin(model_of(body), fuse=True)
    for training in True, True, False:
        assert assert_same(model.train(training), twin.train(training)) == calls


def test_tracing_has_no_effects(capsys, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "LOG", [])
    state = random.getstate()
    for effect in "print('hello')", "LOG.append(1)", "random.random()", "self.steps += 1":
        model = syncnorm.convert(model_of(f"{effect}; return self.bn(x).relu()"), fuse=True)
        assert (capsys.readouterr().out, LOG, random.getstate(), model.steps) == ("", [], state, 0)
    syncnorm.convert(model_of("print('hello'); return self.bn(x).relu()"), fuse=True)(images())
    assert capsys.readouterr().out == "hello\n"


def test_a_global_is_read_at_each_call(monkeypatch):
    model, twin = with_twin(model_of("y = self.bn(x); return F.relu(y) if FLAG else y"), fuse=True)
    assert assert_same(model, twin) == [RELU]
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "FLAG", False)
        assert assert_same(model, twin) == [PLAIN]
    with monkeypatch.context() as patch:
        patch.setattr(F, "relu", torch.tanh)
        assert assert_same(model, twin) == [PLAIN]
    assert assert_same(model, twin) == [RELU]


def test_the_reason_is_told():
    for body, reason in {
        "return self.bn(x).relu() if x.sum() > 0 else x": "Model.forward branches on a computed value",
        "self.kept = self.bn(x).relu()": "Model.forward assigns an attribute",
        "y = self.bn(x); return y.relu(), y": "the value before the ReLU is used more than once",
        "x += self.bn(x); return x.relu()": "it is added in place to a tensor that others may see",
        "return self.bn(x).tanh()": "no ReLU follows",
    }.items():
        assert syncnorm.describe(syncnorm.convert(model_of(body), fuse=True))[0].detail == reason


NAMES = st.sampled_from("abc")
STEPS = st.sampled_from(
    [
        "{0} = self.bn({1})",
        "{0} = self.tail({1})",
        "{0} = self.relu(self.bn2({1}))",
        "{0} = self.bn({1}); {0} += {2}; {0} = self.relu_({0})",
        "{0} = self.bn2({1}); {2} += {0}; {0} = self.leaky({2})",
        "{0} = self.relu({1} + self.tail({2}))",
        "{0} = self.relu({1})",
        "{0} = self.relu_({1})",
        "{0} = self.same({1})",
        "{0} = self.conv({1})",
        "{0} = {1} + {2}",
        "{0} += {1}",
        "{0} *= -1",
        "{0} = {1}[:]",
    ]
)


@settings(max_examples=150)
@given(st.lists(st.tuples(STEPS, NAMES, NAMES, NAMES), min_size=1, max_size=6), st.lists(NAMES, min_size=1))
def test_any_program_computes_what_it_did(steps, results):
    lines = [step.format(*names) for step, *names in steps]
    body = "; ".join(["a, b, c = x, x.sin(), x.cos()", *lines, f"return {', '.join(results)}"])
    model, twin = with_twin(model_of(body), fuse=True)
    x = images()
    given, expected = x.clone(), x.clone()
    with torch.no_grad():  # many of these overwrite what autograd would need
        torch.testing.assert_close((model(given), given), (twin(expected), expected), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)
