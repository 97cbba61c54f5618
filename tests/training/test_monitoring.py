"""Evaluation during training and TensorBoard's tabs, as its own readers and its own server see them."""

import io
import json
import sys

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorboard.plugins.hparams import metadata as hparams

import tfdist as library
from tests.cluster.running import child_named, next_line
from tests.helpers import Process, events, metrics, tfdist, wait_until
from tests.toy import Config, Toy, pass_through

ALONE = ["--num_workers=0", "--num_threads=1"]


class Coin(gymnasium.Env):
    """Four steps that pay for the action 1. It draws a moving dot, and draws from NumPy's global generator."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.random.random(1).astype(np.float32), {}

    def step(self, action):
        self.time += 1
        info = {"is_success": action == 1} if self.time == 4 else {}
        return np.zeros(1, np.float32), float(action), self.time == 4, False, info

    def render(self):
        image = np.zeros((300, 600, 3), np.uint8)
        image[:100, 100 * self.time : 100 * self.time + 100] = 255
        return image


gymnasium.register("TestCoin-v0", Coin)
PPO = ["ppo", "--env_name=TestCoin-v0", "--num_envs=2", "--rollout_steps=16", "--hidden_sizes=8", "--epochs=2", *ALONE]


def evaluations(run_dir):
    path = run_dir / "evaluations.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("run")
    tfdist(*PPO, "--total_steps=160", "--eval_every=64", "--eval_episodes=3", "--gamma=0.9", f"--run_dir={run_dir}")
    return run_dir


def test_evaluations_have_a_curve_a_clip_and_a_best_checkpoint(run):
    reader = events(run)
    curve = reader.Scalars("eval/return")
    assert [point.step for point in curve] == [line["env_steps"] for line in evaluations(run)] == [64, 128, 160]
    assert metrics(run)[-1]["eval/return"] == pytest.approx(curve[-1].value)
    assert {"eval/length", "eval/success_rate", "episode/success_rate"} <= set(reader.Tags()["scalars"])
    best = max(curve, key=lambda point: point.value)
    assert library.load_checkpoint(run / "best").step == best.step
    assert library.load_checkpoint(run).step == 160
    assert 0 <= tfdist("evaluate", run / "best", "--json").json()["success_rate"] <= 1

    assert [image.step for image in reader.Images("eval/clip")] == [64, 128, 160]
    clip = Image.open(io.BytesIO(reader.Images("eval/clip")[-1].encoded_image_string))
    assert (clip.format, clip.n_frames, clip.size) == ("GIF", 4, (240, 120))


def test_evaluations_leave_the_training_as_it_is(run, tmp_path):
    tfdist(*PPO, "--total_steps=160", "--gamma=0.9", f"--run_dir={tmp_path}")
    with_them, without = (library.load_checkpoint(path).arrays for path in (run, tmp_path))
    np.testing.assert_equal(dict(with_them), dict(without))
    assert not evaluations(tmp_path) and not list(tmp_path.glob("best*"))


def test_a_run_describes_itself(run):
    reader = events(run)
    content = reader.SummaryMetadata(hparams.SESSION_START_INFO_TAG).plugin_data.content
    values = hparams.parse_session_start_info_plugin_data(content).hparams
    assert (values["gamma"].number_value, values["command"].string_value) == (0.9, "ppo")
    (text,) = (tf.make_ndarray(event.tensor_proto).item().decode() for event in reader.Tensors("settings"))
    assert text.index("    --gamma=0.9\n") < text.index("Defaults") < text.index("    --clip_range=")
    nodes = {node.name: node.op for node in reader.Graph().node}
    assert nodes["obs"] == nodes["policy/head/weights"] == "Placeholder"
    assert nodes["policy/head/MatMul"] == "MatMul"


@pytest.mark.parametrize(
    "argv",
    [
        "async_q --env_name=TestCoin-v0 --hidden_size=8 --train_frequency=8 --num_actors=2 --max_step=64",
        "thought_game --num_for_update=4 --parallel=2 --epochs=1 --train_iters=2",
        pytest.param(
            "unreal --env_type=gym --env_name=TestCoinPixels-v0 --parallel_size=1 --experience_history_size=30 "
            "--max_time_step=20 --action_repeat=1",
            marks=pytest.mark.slow,
        ),
    ],
    ids=lambda argv: argv.split()[0],
)
def test_the_other_trainers_have_the_same_tags(argv, tmp_path):
    tfdist(*argv.split(), *ALONE, "--eval_every=1", "--eval_episodes=2", f"--run_dir={tmp_path}")
    reader = events(tmp_path)
    tags = {"episode/return", "episode/length", "eval/return"}
    assert tags | ({"episode/success_rate"} if "Coin" in argv else {"eval/win_rate"}) <= set(reader.Tags()["scalars"])
    assert reader.Scalars("eval/return")[-1].step == metrics(tmp_path)[-1]["step"]
    assert reader.Tags()["graph"] and library.load_model(tmp_path / "best")


def test_a_network_that_compares_tensors_has_its_graph(tmp_path):
    argv = ["dl2", "--preset=testbed", "--bidding", "--val_dataset=0", "--training_mode=SL", "--tot_num_steps=1"]
    assert "no graph" not in tfdist(*argv, *ALONE, f"--run_dir={tmp_path}").err
    assert "NotEqual" in {node.op for node in events(tmp_path).Graph().node}


def coin_pixels(render_mode=None):
    env = gymnasium.wrappers.AddRenderObservation(Coin("rgb_array"))
    return gymnasium.wrappers.ResizeObservation(env, (84, 84))


gymnasium.register("TestCoinPixels-v0", coin_pixels)


class Scored(Toy):
    """Its weights count the steps, and are best at 3."""

    @classmethod
    def evaluate(cls, checkpoint, episodes, record=None):
        if record:
            raise RuntimeError("there is no screen")
        pass_through("evaluating", checkpoint.settings["control"])
        return {"return": -abs(checkpoint.arrays["a"][0] - 3), "episodes": episodes}


def test_a_users_system_evaluates_and_a_resume_keeps_the_best(tmp_path, capsys):
    def train(system, **more):
        library.train(system, Config.of(run_dir=str(tmp_path), control=str(tmp_path), num_workers=0, **more))

    with pytest.raises(library.UserError, match="--eval_every needs a System that overrides evaluate"):
        train(Toy, eval_every=4)
    (tmp_path / "trap.evaluating").write_text("1 / 0")
    train(Scored, steps=4, eval_every=4, eval_episodes=7, num_threads=2)
    said = capsys.readouterr().err
    assert "the evaluation after 4 environment steps failed" in said and "ZeroDivisionError" in said
    assert said.count("no clip: there is no screen") == 1
    train(Scored, steps=6, num_threads=1)
    expected = [(step - 1, 4 * step, -abs(step - 3), 7) for step in range(2, 7)]
    assert [tuple(line.values()) for line in evaluations(tmp_path)] == expected
    assert [point.step for point in events(tmp_path).Scalars("eval/return")] == [1, 2, 3, 4, 5]
    best = library.load_checkpoint(tmp_path / "best")
    assert (best.step, best.arrays["a"][0]) == (3, 3)


@pytest.mark.slow
def test_workers_go_on_while_an_evaluation_hangs_or_its_process_dies(tmp_path):
    (tmp_path / "trap.evaluating").touch()
    argv = [sys.executable, __file__, "--num_workers=2", "--pause=0.02", "--eval_every=4", f"--control={tmp_path}"]
    with Process([*argv, f"--run_dir={tmp_path}/run"], tmp_path / "log", fork=True) as process:
        wait_until(lambda: "some are skipped" in process.output, explain=lambda: process.output)
        assert set(next_line(tmp_path, process, lambda line: len(set(line["by"])) == 2)["by"]) == {0, 1}
        assert not evaluations(tmp_path / "run")
        (tmp_path / "held.evaluating").unlink()
        wait_until(lambda: "after 20 environment steps: return -2" in process.output, explain=lambda: process.output)
        assert library.load_checkpoint(tmp_path / "run" / "best").arrays["a"][0] == 3

        child_named(process, "eval").kill()
        wait_until(lambda: "Evaluation after" in process.output.partition("the evaluator was killed")[2])
        process.popen.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize(("pay", "shown"), [(2474.0, "9,896"), (-249.9, "-1,000"), (0.12345, "0.494")])
def test_the_progress_line_writes_a_score_without_an_exponent(tmp_path, monkeypatch, pay, shown):
    step = Coin.step

    def paying(self, action):
        observation, _, *rest = step(self, action)
        return observation, pay, *rest

    monkeypatch.setattr(Coin, "step", paying)
    result = tfdist(*PPO, "--total_steps=32", f"--run_dir={tmp_path}")
    assert f"recent_return {shown}\n" in result.err


if __name__ == "__main__":
    library.main(Scored)
