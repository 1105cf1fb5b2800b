import pytest
from hypothesis import settings

from extractlab.runtime import ray_session

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray for the whole test run: starting it takes seconds."""
    with ray_session():
        yield
