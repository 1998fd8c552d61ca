import json
import threading
from pathlib import Path

import pytest
import torch

from latentserve.workers.profiler import Profiler


def test_a_profile_records_a_thread_that_was_already_waiting_for_work(tmp_path):
    wake = threading.Event()
    engine = threading.Thread(target=lambda: wake.wait() and torch.ones(3).cumsum(0))
    engine.start()
    profiler = Profiler()
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        profiler.start(str(tmp_path / "file"), "rank0")
    profiler.start(str(tmp_path / "new"), "rank0", use_gzip=False)
    wake.set()
    engine.join()
    events = json.loads(Path(profiler.stop()).read_text())["traceEvents"]
    assert "aten::cumsum" in {event.get("name") for event in events}
    assert profiler.stop() is None
