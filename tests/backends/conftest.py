import pytest

from tilecli.backend import registry


@pytest.fixture
def rediscover(monkeypatch):
    """Plugins and devices are found and started afresh in this test, and forgotten after it."""
    monkeypatch.setattr(registry, "_open", {})
    monkeypatch.setattr(registry, "_driver_owners", {})
    caches = registry.plugins, registry._backend, registry.devices
    for each in caches:
        each.cache_clear()
    yield
    for each in caches:
        each.cache_clear()
