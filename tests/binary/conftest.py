# huggingface_hub reads the environment once, on first use. That must happen before `hub` points it at a mock.
import huggingface_hub.constants  # noqa: F401
import pytest

from support.hub import FILES, REPO, MockHub, gguf_named


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub that the binary uses, with an empty cache in `tmp_path`."""
    mock = MockHub()
    mock.repositories[REPO] = {path: gguf_named(path) for path in FILES}
    for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_ASSETS_CACHE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv("HF_ENDPOINT", mock.endpoint)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    yield mock
    mock.close()
