import pytest

from deploy.bulk import retry
from tests.deploy.bulk.support import Job, ScriptedServer


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF_SECONDS", 0.005)
    for name in ("OPENAI_API_KEY", "TIDELOOP_API_KEY"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(monkeypatch, tmp_path):
    # It speaks no TLS, and loading the system's certificates would be most of a job's time.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def job(tmp_path, server):
    return Job(tmp_path, base_url=server.url, model="m")
