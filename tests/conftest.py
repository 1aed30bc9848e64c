import os
import uuid

import pytest
from hypothesis import settings

# Before NumPy and MLflow are imported. Tests run two at a time, on their own stores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ["TILESWEEP_RECORDS_DIR"] = os.devnull  # outside a test, records are neither read nor written

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    """With no C compiler, a test that asks for one is skipped, unless it set the search up itself."""
    from tilesweep.compiler import cc
    from tilesweep.errors import BuildError

    def search():
        return os.environ.get("PATH"), os.environ.get("CC")

    find, usual = cc.find_compiler, search()
    try:
        find()
    except BuildError:
        cc.find_compiler = lambda: pytest.skip("it needs a C compiler") if search() == usual else find()


@pytest.fixture(autouse=True)
def own_tuning_records(tmp_path_factory, monkeypatch):
    """No test sees the records of another. The folder is made only when one is written."""
    monkeypatch.setenv(
        "TILESWEEP_RECORDS_DIR", str(tmp_path_factory.getbasetemp() / f"records-{uuid.uuid4()}")
    )
