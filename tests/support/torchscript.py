"""TorchScript's compilers, for tests that are skipped where torch has removed them."""

import pytest
import torch


def _compiler(name):
    return getattr(torch.jit, name, lambda *_: pytest.skip(f"this torch has no torch.jit.{name}"))


script, trace = _compiler("script"), _compiler("trace")
