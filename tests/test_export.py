"""`tfdist export`: every system's policy as a SavedModel that plain TensorFlow runs."""

import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import tfdist, untrained
from tfdist import load_model

# Runs with tfdist made unimportable.
SERVE = """
import sys
sys.modules["tfdist"] = sys.modules["keras"] = None
import numpy as np, tensorflow as tf
for folder in sys.argv[1:]:
    policy = tf.saved_model.load(folder).signatures["serving_default"]
    inputs = {name: tf.constant(array) for name, array in np.load(f"{folder}.in.npz").items()}
    np.savez(f"{folder}.out.npz", **policy(**inputs))
"""
RUNS = {
    "thought_game": ["--preset=add_bn", "--initial_type=he", "--scale_inputs"],
    "source_game": ["--preset=stand_in", "--add_image", "--initial_type=he"],
    "async_q": ["--dueling"],
    "unreal": ["--preset=a3c"],
    "dl2": ["--preset=small"],
}


@pytest.mark.slow
def test_exports_predict_as_the_checkpoints_do(tmp_path):
    rng, expected = np.random.default_rng(0), {}
    for command, flags in RUNS.items():
        run_dir, folder = tmp_path / f"{command}_run", tmp_path / command
        untrained(run_dir, command, *flags)
        assert "serving_default" in tfdist("export", run_dir, folder).out
        model = load_model(run_dir)
        inputs = {
            name: rng.uniform(0, 3, [size or 2 for size in spec.shape]).astype(spec.dtype.as_numpy_dtype)
            for name, spec in model.serving().inputs.items()
        }
        np.savez(f"{folder}.in.npz", **inputs)
        if command == "unreal":
            inputs["state"] = (inputs.pop("c"), inputs.pop("h"))
        expected[folder] = {key: value for key, value in model.predict(**inputs).items() if key != "state"}
    assert "not an empty folder" in tfdist("export", run_dir, folder, status=2).err

    subprocess.run([sys.executable, "-c", SERVE, *expected], check=True)
    for folder, outputs in expected.items():
        served = np.load(f"{folder}.out.npz")
        for key, value in outputs.items():
            np.testing.assert_allclose(served[key], value, rtol=1e-4, atol=1e-5, err_msg=f"{folder.name} {key}")
