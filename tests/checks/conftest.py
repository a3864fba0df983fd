from importlib.metadata import EntryPoint
from types import SimpleNamespace

import pytest

from tilecli.backend import registry
from tilecli.backend.protocol import DeviceInfo


@pytest.fixture
def plug_in(monkeypatch, request):
    """`plug_in(name=open_device, ...)` makes those the only backends beside `cpu`."""

    def plug_in(**openers):
        modules = {"cpu": registry._backend("cpu")}
        for name, open_device in openers.items():
            info = DeviceInfo(name, 0, request.node.name, False, 1 << 32)
            modules[name] = SimpleNamespace(devices=lambda info=info: [info], open_device=open_device)
        monkeypatch.setattr(registry, "plugins", lambda: {name: EntryPoint(name, name, "") for name in modules})
        monkeypatch.setattr(registry, "_backend", modules.__getitem__)
        registry.devices.cache_clear()

    yield plug_in
    registry.devices.cache_clear()
