"""Forwards of many kinds: each must compute what it did, and be fused exactly where that is safe."""

import functools
import linecache
import random
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint  # noqa: F401 - the forwards below use it

import syncnorm
from syncnorm.conversion.fusion import fused_class, unfused_class
from tests.conversion.models import Block, assert_same, images, scramble, with_twin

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


class Static(nn.Module):
    @staticmethod
    def forward(x, gain=2):
        return F.relu(x * gain)


class Twice(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, x: 2 * x)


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
        self.acts = nn.ModuleList([nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Mish()])
        self.static, self.seen = Static(), []
        self.apply_twice, self.partial = Twice.apply, functools.partial(torch.mul, other=2)

    def helper(self, x, extra=None):
        return self.relu(self.bn(x) if extra is None else self.bn(x) + extra)

    def pair(self, x):
        return self.relu(self.bn(x))

    @property
    def maybe(self):
        return None


def model_of(body):
    """A module with this forward, as a notebook's cell defines it."""
    source, scope = "def forward(self, x):\n " + body.replace("\n", "\n "), {}
    file = f"<cell {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), globals(), scope)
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
    "return self.relu6(self.bn(x))": ["relu6"],
    "return F.relu6(self.bn(x) + x, inplace=True)": ["add, relu6"],
    "return F.silu(self.bn(x))": ["silu"],
    "return F.gelu(self.bn(x))": ["gelu"],
    "return F.gelu(self.bn(x), approximate='tanh')": ["gelu_tanh"],
    "return F.hardswish(x + self.bn(x))": ["add, hardswish"],
    "z = x * 2; y = F.silu(self.bn(x) + z); z += 1; return y, z": ["add, silu"],
    "return F.gelu(self.bn(x) + self.tail(x))": [PLAIN, "add, gelu"],
    "return F.mish(self.bn(x), True)": ["mish"],
    "for act in self.acts: x = act(self.bn(x))\nreturn x": ["silu", "gelu", "gelu_tanh", "hardswish", "mish"],
    "for bn, act in zip(self.stack, self.acts):\n x = bn(x)\n x = act(x)\nreturn x": ["silu", "gelu"],
    "y = self.bn(x); z = self.relu(y); return z * 2": [RELU],
    "y = self.bn(x); return F.max_pool2d(self.relu(y), 2)": [RELU],
    "y = self.bn(x)\nif self.absent is not None: y = y * 2\nreturn self.relu(y)": [RELU],
    "y = self.bn(x); f = getattr(self, 'f', None)\nif f is not None: y = f(y)\nreturn y.relu()": [RELU],
    "with torch.enable_grad(): return self.relu(self.bn(x))": [RELU],
    "return self.pair(x) * 2, self.pair(x.sin())": [RELU, RELU],
    "return self.relu(self.same(self.bn(x)))": [RELU],
    "return self.relu(self.tail(x))": [RELU],
    "return self.relu(self.bn(x) + x)": [ADD],
    "return self.relu(x + self.bn(x))": [ADD],
    "y = self.bn(x); y += self.empty(x); return self.relu_(y)": [ADD],
    "return self.relu(self.bn(x) + self.projection(x))": [ADD],
    "y = self.bn(x); y += self.tail(x); return self.relu_(y)": [PLAIN, ADD],
    "return self.relu(self.bn(x)), self.bn(x), self.relu(self.bn(x) + x)": [RELU, PLAIN, ADD],
    "for layer in self.stack: x = F.relu(layer(x))\nreturn x": [RELU, RELU],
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
    # Forms that are not recognized.
    "return self.leaky(torch.add(self.bn(x), x))",
    "return self.bn(x).add_(x).relu_()",
    "return self.relu(self.bn(x) + F.pad(x[:, 1:], (0, 0, 0, 0, 1, 0)))",
    "return self.helper(x, self.nothing(x))",
    "return self.static(self.bn(x))",
    "return F.hardtanh(self.bn(x))",
    # Something happens while the layer would wait.
    "x = x * 1; y = self.bn(x); self.bn.eval(); return self.relu(y)",
    "y = self.bn(x); z = self.bn.running_mean * 1; return self.relu(y) + z[0]",
    "y = self.bn(x); self.kept = y; return self.relu(y), self.kept",
    "y = self.bn(x); z = lambda: y; return self.relu(y), z()",
    "y = self.bn(x)\nwith torch.no_grad(): z = self.relu(y)\nreturn z * x",
    "y = self.bn(x)\nfor _ in range(2): x = x + self.relu(y)\nreturn x",
    "y = self.bn(x); return [self.relu(y) for _ in range(2)]",
    "y = self.bn(x); z = self.relu(y); return z, locals()['y']",
    "y = self.bn(x); y *= 2; return self.relu(y)",
    "y = self.bn(x); y = x; return self.relu(y)",
    "self.bn(x); return x",
]

# What a trace would miss or freeze runs as written, around the fused call.
DYNAMIC = [
    "return self.bn(x).relu() if x.sum() > 0 else -self.bn(x).relu()",
    "y = self.nothing(x); return self.bn(x).relu() * (2 if y is None else 3)",
    "x2 = x; x = self.nothing(x); return self.bn(x2).relu() * (2 if x is None else 3)",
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
    "return self.bn(x).relu() + self.gain.expand(3, 5, 5) + self.apply_twice(x) + self.partial(x)",
    "self.seen.append(x); return self.bn(x).relu() + self.seen.pop(0)",
    "return self.bn(x).relu() if len(x) < 4 else self(x[1:])",
]


FORWARDS = FUSED | {body: [PLAIN] for body in UNFUSED} | {body: [RELU] for body in DYNAMIC}


def fused_pair(body):
    """With the forward rewritten, even if `convert` sees nothing in it to fuse."""
    model, twin = with_twin(model_of(body), fuse=True)
    model.__class__ = fused_class(unfused_class(type(model)))
    return model, twin


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("body", "calls"), FORWARDS.items())
def test_a_forward(body, calls):
    model, twin = with_twin(model_of(body), fuse=True) if any(calls) else fused_pair(body)
    for training in True, True, False:
        assert assert_same(model.train(training), twin.train(training)) == calls
    if any(calls):
        told = {row.detail for row in syncnorm.describe(model) if row.status == "fused"}
        assert {detail for details in told for detail in details.split("; ")} == {*calls} - {PLAIN}


@pytest.mark.slow
@pytest.mark.parametrize("body", FORWARDS)
def test_what_compiled_whole_still_does(body):
    torch.compiler.reset()
    (model, twin), x = fused_pair(body), images()
    try:
        torch.compile(model_of(body), fullgraph=True, backend="eager")(x.clone())
        whole = True
    except torch._dynamo.exc.Unsupported:
        whole = False
    results = []
    for each in torch.compile(model, fullgraph=whole, backend="eager"), twin:
        torch.manual_seed(1)
        results.append(each(x.clone()))
    torch.testing.assert_close((results[0], model.state_dict()), (results[1], twin.state_dict()))


def test_converting_has_no_effects(capsys, monkeypatch):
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
        "y = self.bn(x); return y.relu(), y": "its output is used more than once",
        "x += self.bn(x); return x.relu()": "it is added in place to a tensor that others may see",
        "return self.bn(x).tanh()": "no activation directly follows",
        "return self.bn(x).relu(), locals()": "Model.forward uses locals",
        "yield self.bn(x).relu()": "Model.forward is decorated, or is no plain method",
    }.items():
        assert syncnorm.describe(syncnorm.convert(model_of(body), fuse=True))[0].detail == reason


class Inherits(Block):
    def forward(self, x, /, *others, gain=2, **options):
        return F.silu(super().forward(x)) * gain, others, options


class Decorated(Block):
    forward = torch.enable_grad()(Block.forward)


class Borrows(Block):
    forward = Inherits.forward


class Private(Block):
    __gain = 2

    def forward(self, x):
        return self.relu(self.bn1(x)) * self.__gain


class Registered(Block):
    def __init_subclass__(cls):
        raise AssertionError("a registry would now hold this class")


def enclosed(gain=2):
    class Enclosed(Block):
        def forward(self, x):
            return self.relu(self.bn1(x)) * gain

    return Enclosed()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Decorated, "is decorated"),
        (Private, "uses __gain"),
        (Registered, "cannot safely be derived from"),
        (enclosed, "enclosing function"),
    ],
)
def test_a_forward_that_runs_as_written(build, reason):
    model, twin = with_twin(scramble(build()), fuse=True)
    assert not any(assert_same(model, twin))
    assert reason in syncnorm.describe(model)[0].detail


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super(Activated, self).forward(x))  # noqa: UP008


@pytest.mark.parametrize(("build", "calls"), [(Inherits, [RELU, ADD]), (lambda: Activated(3), [RELU])])
def test_super_under_compile(build, calls):
    model, twin = with_twin(scramble(build()), fuse=True)
    assert assert_same(model, twin) == calls
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x := images()), twin(x))


def test_an_inherited_forward_and_every_kind_of_argument():
    model, twin = with_twin(scramble(Inherits()), fuse=True)
    assert assert_same(model, twin) == [RELU, ADD]
    assert assert_same(model, twin, lambda model, x: model(x, x.sin(), gain=3, x=x.cos())) == [RELU, ADD]
    with pytest.raises(TypeError, match="super"):  # as it would unconverted
        syncnorm.convert(scramble(Borrows()), fuse=True)(images())


@pytest.mark.parametrize("edit", ["F.relu(self.bn(x)) * 3", "(", None], ids=["edited", "broken", "deleted"])
def test_a_file_that_changed_since_it_was_imported(tmp_path, edit):
    source = "import torch.nn.functional as F\ndef forward(self, x):\n    return {}\n".format
    (file := tmp_path / "model.py").write_text(source("F.relu(self.bn(x)) * 2"))
    model = scramble(type("Model", (Parts,), {"forward": runpy.run_path(str(file))["forward"]})())
    file.write_text(source(edit)) if edit else file.unlink()
    model, twin = with_twin(model, fuse=True)
    assert assert_same(model, twin) == [PLAIN]
    assert syncnorm.describe(model)[0].detail == "Model.forward has no source file, or one that has changed"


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
        "{0} = {1}",
        "{0}.mul_(2)",
        "{0} = self.projection({1})",
        "{0} = self.empty({1})",
        "{0} += self.tail({1})",
        "{0} = self.relu_({1}) if self.training else {2}",
        "{0} = self.relu({1}) * self.relu_({2})",
    ]
)


HEADS = st.sampled_from(
    [
        *[""] * 6,
        "if FLAG: ",
        "if self.absent: ",
        "if a.sum() > 0: ",
        "for _ in range(2): ",
        "with torch.no_grad(): ",
    ]
)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(HEADS, STEPS, NAMES, NAMES, NAMES), min_size=1, max_size=6),
    st.lists(NAMES, min_size=1),
)
def test_any_program_computes_what_it_did(steps, results):
    lines = [head + step.format(*names) for head, step, *names in steps]
    model, twin = fused_pair(
        "\n".join(["a = x; b = x.sin(); c = x.cos()", *lines, f"return {', '.join(results)}"])
    )
    x = images()
    given, expected = x.clone(), x.clone()
    with torch.no_grad():  # many of these overwrite what autograd would need
        torch.testing.assert_close((model(given), given), (twin(expected), expected), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)
