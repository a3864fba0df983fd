import pytest

from checkpoint_support import small_model


@pytest.fixture
def model(cli, rng):
    """The members of the sharded model in `model/`."""
    return small_model(rng)
