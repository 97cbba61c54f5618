"""`model.act` and an export's `act` see what training saw, and the exports convert to LiteRT and ONNX."""

import copy
import os
import sys
from unittest import mock

import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from tests.async_q.tasks import Constant, register
from tests.helpers import tfdist, untrained
from tests.ppo.toys import toy
from tfdist import UserError, checkpoint, load_checkpoint, load_model
from tfdist.async_q import environment
from tfdist.envs.factory import make_env

PICTURES = [f"--env_name={toy('Anything')}", '--env_kwargs={"observations": "channels_first"}']
RUNS = {
    "ppo_lstm": ["ppo", "--env_name=CartPole-v1", "--lstm_size=4"],
    "ppo_mask": ["ppo", "--env_name=Taxi-v4" if "Taxi-v4" in gymnasium.registry else "--env_name=Taxi-v3"],
    "a3c_continuous": ["a3c", "--env_name=Pendulum-v1"],
    "q_pictures": ["async_q", *PICTURES, "--initializer=he"],
    "unreal": [
        "unreal",
        "--env_type=gym",
        "--env_name=tfdist/Maze-v0",
        "--parallel_size=1",
        "--experience_history_size=30",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        PICTURES,
        [f"--env_name={toy('Anything')}", '--env_kwargs={"observations": "dict"}', "--history_length=2"],
        ["--env_name=Breakout-v0", "--random_start=0", "--resize_filter=pillow"],
    ],
    ids=["pictures", "numbers", "atari"],
)
def test_q_learning_acts_on_the_states_that_its_wrappers_make(flags, tmp_path):
    model = load_model(untrained(tmp_path, "async_q", "--initializer=he", *flags))
    config, memory = model.config, None
    with (
        environment.make_environment(config, training=False) as wrapped,
        make_env(config.env_name, config) as bare,
    ):
        first = bare.action_space.start
        bare.unwrapped.observation_space = copy.deepcopy(bare.observation_space)  # The toy draws from its space.
        (state, _), (observation, _) = wrapped.reset(seed=1), bare.reset(seed=1)
        for _ in range(6):
            action, memory = model.act(observation, memory)
            q = model.predict([state])["q"][0]
            assert q[action - first] == pytest.approx(q.max(), abs=0.01)
            newer = state[..., config.planes :].ravel()
            assert memory[1:] == pytest.approx(newer, abs=1.01 if config.images else 1e-6)
            state, observation = wrapped.step(1)[0], bare.step(1 + first)[0]


def test_a_run_acts_by_its_stored_preprocessing_without_its_environment(tmp_path):
    space = gymnasium.spaces.Box(0, 255, (3,), np.uint8)
    name = register(
        "Bytes-v0", Constant, space=space, actions=gymnasium.spaces.Discrete(2, start=5), observation=[0] * 3
    )
    saved = load_checkpoint(untrained(tmp_path, "async_q", f"--env_name={name}"))
    assert saved.settings["preprocessing"] == [["Flatten"], ["Scale", 255], ["Stack", 1]]
    del gymnasium.registry["Bytes-v0"]
    model = load_model(tmp_path)
    assert model.act([255, 0, 51]) == (5 + model.predict([[1, 0, 0.2]])["q"].argmax(), None)

    for step in (["Scale", "much"], ["Resize", 10**9, 1, "area"], ["print"], []):
        checkpoint.write(saved.replace(settings={**saved.settings, "preprocessing": [step]}))
        with pytest.raises(UserError, match="unknown step"):
            load_model(tmp_path).act([0, 0, 0])


def test_a_wrong_shape_is_an_error(tmp_path):
    model = load_model(untrained(tmp_path / "run", *RUNS["ppo_mask"]))
    with pytest.raises(UserError, match="observation must be"):
        model.act([[3, 4]])
    tfdist("export", tmp_path / "run", tmp_path / "out")
    exported = tf.saved_model.load(str(tmp_path / "out"))
    with pytest.raises(tf.errors.InvalidArgumentError):
        exported.signatures["act"](observation=tf.constant(3, tf.int64), action_mask=tf.ones([1, 6], tf.int8))


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_litert_and_onnx_act_as_the_model_does(name, tmp_path, monkeypatch):
    convert = pytest.importorskip("tf2onnx.convert", reason="tf2onnx is not installed")
    onnxruntime = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    litert = pytest.importorskip("ai_edge_litert.interpreter", reason="ai-edge-litert is not installed")
    model, out = load_model(untrained(tmp_path / "run", *RUNS[name])), str(tmp_path / "out")
    tfdist("export", tmp_path / "run", out)
    converted = tf.lite.TFLiteConverter.from_saved_model(out, signature_keys=["act"]).convert()
    lite = litert.Interpreter(model_content=converted).get_signature_runner("act")
    to_onnx = ["convert", "--saved-model", out, "--signature_def", "act", "--output", f"{out}.onnx"]
    monkeypatch.setattr(sys, "argv", to_onnx)
    with mock.patch.dict(os.environ):  # It changes TensorFlow's log level, for every process that a later test starts.
        convert.main()
    onnx = onnxruntime.InferenceSession(f"{out}.onnx")

    acting, memory = model.acting(), None
    with make_env(model.config.env_name, model.config) as env:
        observation, info = env.reset(seed=0)
        for _ in range(3):
            inputs = acting.checked_inputs(observation, memory, info.get("action_mask"), 0.0)[0]
            inputs = {key: inputs[key].astype(spec.dtype.as_numpy_dtype) for key, spec in acting.inputs().items()}
            action, memory = model.act(observation, memory, info.get("action_mask"))
            by_onnx = dict(zip([output.name for output in onnx.get_outputs()], onnx.run(None, inputs), strict=True))
            for outputs in (lite(**inputs), by_onnx):
                assert outputs["action"][0] == pytest.approx(action, abs=1e-4)
                if memory is not None:
                    assert outputs["next_state"][0] == pytest.approx(memory, abs=1.01 if "pictures" in name else 1e-4)
            observation, *_, info = env.step(action)


@pytest.mark.slow
def test_a_q_learner_trains_a_keras_torso_with_its_own_state(tmp_path):
    run = ["async_q", "--env_name=CartPole-v1", "--network=tests.ppo.toys:normalised_torso"]
    before = load_model(untrained(tmp_path / "fresh", *run)).checkpoint.arrays
    tfdist(*run, "--num_workers=0", "--num_threads=2", "--max_step=2000", f"--run_dir={tmp_path / 'run'}")
    after = load_checkpoint(tmp_path / "run").arrays
    torso = [name for name in before if "/torso/" in name and "optimizer" not in name]
    assert any("moving_mean" in name for name in torso)
    assert not any(np.array_equal(before[name], after[name]) for name in torso)
    assert "act signature takes observation float32[None, 4]" in tfdist("export", tmp_path / "run", tmp_path / "x").out


def test_a_thought_agent_takes_its_most_likely_action_in_its_game(tmp_path):
    model = load_model(untrained(tmp_path, "thought_game"))
    observation, _ = gymnasium.make("tfdist/ThoughtGame-v0").reset(seed=0)
    probs = model.predict([observation])["probs"][0]
    assert model.act(observation) == (probs.argmax(), None)
    assert model.act(observation, action_mask=probs < probs.max())[0] == probs.argsort()[-2]
