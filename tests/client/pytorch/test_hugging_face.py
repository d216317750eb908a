import os
from pathlib import Path

import pytest

from tests.support.commands import EAGERMESH, finished


@pytest.mark.interop
@pytest.mark.timeout(400)  # the first run downloads the model
def test_accelerate_and_trainer_send_their_gradients_through_the_backend(tmp_path):
    command = [*EAGERMESH, "run", "-n", 2, Path(__file__).parent / "hugging_face.py"]
    result = finished(*command, env=os.environ | {"OMP_NUM_THREADS": "1"}, cwd=tmp_path, text=True, timeout=390)
    assert result.returncode == 0, result.stderr
    assert [result.stdout.count(f"passed with_{name}\n") for name in ("accelerate", "trainer")] == [2, 2]
