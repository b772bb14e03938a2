import pytest
from hypothesis import HealthCheck, settings

from tests.support.processes import Services

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture
def services(tmp_path):
    with Services(tmp_path) as running:
        yield running
        # pytest shows this only for a test that failed.
        for service in running.started:
            print(" ".join(service.command), service.output[-3000:], sep="\n")
