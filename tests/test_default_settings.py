"""The other tests have XLA compile quickly. Here it compiles as it does for users, and must give the same weights."""

import numpy as np
import pytest

from tests.helpers import Process
from tests.release import runs
from tfdist import load_checkpoint


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_lstm", "async_q_plain"])  # XLA compiles all of one update and part of the other.
def test_a_run_ends_at_the_same_weights_with_xlas_defaults(name, tmp_path):
    run, quick, default = runs.RUNS[name], *(runs.unpack(name, tmp_path / folder) for folder in ("quick", "default"))
    before = load_checkpoint(quick).arrays
    runs.resume(run, quick)
    argv = [run.command, f"--flagfile={default}/flags.txt", f"--run_dir={default}", f"--{run.budget}={2 * run.steps}"]
    with Process.tfdist(*argv, log=tmp_path / "log", env={"XLA_FLAGS": ""}) as process:
        assert process.wait() == 0, process.output
    ours, theirs = (load_checkpoint(folder).arrays for folder in (quick, default))
    changes = {key: theirs[key] - array for key, array in before.items() if array.dtype == np.float32 and array.ndim}
    assert any(change.any() for change in changes.values())
    for key, change in changes.items():
        np.testing.assert_allclose(ours[key], theirs[key], 1e-6, 0.01 * np.abs(change).max(), err_msg=key)
