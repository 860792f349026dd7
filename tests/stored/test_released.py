"""What release 0.1 stored still opens whole, and what is stored today names nothing that may move."""

import io
import sys
from pathlib import Path

import pytest
import torch

import syncnorm
from tests.support.jobs import run

FOLDER = Path(__file__).parent / "c01678a"
EXPECTED = torch.load(FOLDER / "expected.pt")
MODELS = ["converted", "fused", "built", "lazy", "communicator"]


def load(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def saved(model):
    torch.save(model, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def assert_runs_as_it_did(model, name):
    with torch.no_grad():
        actual = {f"{name}/eval": model.eval()(EXPECTED["x"]), f"{name}/train": model.train()(EXPECTED["x"])}
    actual |= {f"{name}/state/{key}": value for key, value in model.state_dict().items()}
    torch.testing.assert_close(actual, {key: EXPECTED[key] for key in EXPECTED if key.startswith(f"{name}/")})


@pytest.mark.parametrize("again", [False, True], ids=["as stored", "stored again"])
@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model(name, again):
    model = torch.load(saved(load(name)), weights_only=False) if again else load(name)
    if name == "communicator":
        with pytest.raises(RuntimeError, match=r"layer '1' .* Set its `process_group` again"):
            model(EXPECTED["x"])
        syncnorm.convert(model, "node")
    assert_runs_as_it_did(model, name)


def test_settings_and_fusion_are_kept():
    assert {layer.process_group for layer in load("converted") if hasattr(layer, "eps")} == {2}
    assert [row.status for row in syncnorm.describe(load("fused"))][:2] == ["fused", "fused"]
    assert not [
        value for module in load("fused").modules() for value in vars(module).values() if callable(value)
    ]
    layer = load("built")[1]
    assert (layer.activation, layer.negative_slope, layer.process_group) == ("leaky_relu", 0.2, "node")
    assert b"syncnorm" not in saved(syncnorm.revert(load("fused"))).read()


def scrambled():
    model = load("built")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    model[0].ratio = 0
    model(torch.randn(2, 3, 4, 4))
    return model


def test_a_state_dict():
    model = scrambled()
    model.load_state_dict(torch.load(FOLDER / "state_dict.pt"))
    assert_runs_as_it_did(model, "built")


def test_packed_weights():
    model = scrambled()
    syncnorm.binary.unpack(model, torch.load(FOLDER / "packed.pt"))
    torch.testing.assert_close(model.eval()(EXPECTED["x"]), EXPECTED["packed/eval"])


def test_a_process_that_has_not_imported_syncnorm():
    program = f"import torch; print(torch.load({str(FOLDER / 'lazy.pt')!r}, weights_only=False))"
    assert "SyncLazyBatchNorm2d" in run([sys.executable, "-c", program]).stdout


@pytest.mark.parametrize("name", MODELS)
def test_new_pickles_hold_public_names_only(name):
    names = torch.serialization.get_unsafe_globals_in_checkpoint(saved(load(name)))
    assert {name.rpartition(".")[0] for name in names if "syncnorm" in name} == {"syncnorm"}
