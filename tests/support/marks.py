import pytest


def slow_except(values, *quick):
    """Parameters of which a default run takes only a few, since each compiles kernels of its own."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
