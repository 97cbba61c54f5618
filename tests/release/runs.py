"""The runs that the releases wrote into `runs/`, and how to unpack and play them."""

import dataclasses
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

import tfdist
from tests import helpers
from tests.release import own_work

FOLDER = Path(__file__).parent / "runs"
SEEDED = "seeded.json"
IN_PROCESS = ["--num_workers=0", "--num_threads=1"]


@dataclasses.dataclass(frozen=True)
class Run:
    """A command line. It was trained until the flag `budget` was `steps`; `inputs` are the shapes for `predict`.

    Attributes:
        code: The flags that name the user's own code, which every command is given again.
        acts: Whether `act` is pinned too, on the observations of `own_work.stalls`.
    """

    command: str
    flags: str
    budget: str
    steps: int
    inputs: tuple[tuple[int, ...], ...]
    images: bool = False
    seeded: bool = False
    more_flags: tuple[str, ...] = ()
    code: dict[str, str] = dataclasses.field(default_factory=dict)
    acts: bool = False

    @property
    def code_flags(self):
        return [f"--{name}={value}" for name, value in self.code.items()]

    @property
    def argv(self):
        return [*self.flags.split(), *self.more_flags, *self.code_flags, "--seed=7", *IN_PROCESS]


_THOUGHT = "--num_for_update=4 --parallel=2 --epochs=1 "
_SOURCE = _THOUGHT + "--preset=stand_in "
_PPO = "--num_envs=2 --rollout_steps=8 --batch_size=16 --epochs=1 --hidden_sizes=8,8 "
_Q = "--hidden_size=8 --train_frequency=8 --num_actors=2 --exchange_period=2 --test_step=32 "
_BREAKOUT = _Q + "--env_name=Breakout-v0 --screen_height=28 --screen_width=36 "
_DL2 = (
    "--preset=testbed --tot_num_jobs=4 --sched_window_size=4 --num_neurons_per_fcn=8 --replay_memory_size=32 "
    "--mini_batch_size=8 --val_dataset=1 "
)
_JSON = ('--env_kwargs={"max_episode_steps": 5}',)
_FIRST = {
    "thought_game": Run("thought_game", _THOUGHT, "train_iters", 2, ((3, 20),)),
    "thought_game_add_bn": Run(
        "thought_game", _THOUGHT + "--preset=add_bn --scale_inputs", "train_iters", 1, ((3, 20),), seeded=True
    ),
    "source_game": Run("source_game", _SOURCE, "max_iters", 1, ((3, 20), (3, 4)), seeded=True),
    "ppo_discrete": Run("ppo", _PPO + "--env_name=CartPole-v1", "total_steps", 32, ((3, 4),), more_flags=_JSON),
    "ppo_continuous": Run("ppo", _PPO + "--env_name=Pendulum-v1", "total_steps", 32, ((3, 3),)),
    "ppo_images": Run(
        "ppo", _PPO + "--env_name=tfdist/Maze-v0 --image_size=44", "total_steps", 16, ((3, 44, 44, 3),), True, True
    ),
    "async_q_vectors": Run("async_q", _Q + "--env_name=CartPole-v1", "max_step", 64, ((3, 4, 1),)),
    "async_q_plain": Run("async_q", _BREAKOUT, "max_step", 32, ((3, 28, 36, 4),), images=True),
    "async_q_dueling": Run("async_q", _BREAKOUT + "--dueling", "max_step", 32, ((3, 28, 36, 4),), True, True),
    "unreal": Run(
        "unreal",
        "--parallel_size=1 --experience_history_size=30 --exchange_period=1",
        "max_time_step",
        20,
        ((3, 84, 84, 3), (3, 5)),
        images=True,
        seeded=True,
    ),
    "dl2_sl": Run("dl2", _DL2 + "--training_mode=SL", "tot_num_steps", 4, ((3, 6, 4),)),
    "dl2_rl": Run("dl2", _DL2 + "--training_mode=RL", "tot_num_steps", 4, ((3, 6, 4),)),
    "dl2_bidding": Run("dl2", "--preset=tuned " + _DL2 + "--sl_steps=2", "tot_num_steps", 4, ((3, 40, 4),)),
}
_A3C = "--envs_per_worker=2 --rollout_steps=8 --hidden_sizes=8,8 "
_PQN = "--algorithm=pqn --hidden_size=8 --num_actors=2 --rollout_steps=8 --minibatch_size=16 --test_step=32 "
_CARTPOLE, _OWN = "--env_name=CartPole-v1 ", "tests.release.own_work"
_LAYERS, _STALL = {"network": f"{_OWN}:layers"}, {"env_name": f"{_OWN}:Stall"}
_SECOND = {
    "a3c": Run("a3c", _A3C + _CARTPOLE, "total_steps", 64, ((3, 4),)),
    "pqn": Run("async_q", _PQN + _CARTPOLE, "max_step", 64, ((3, 4, 1),)),
    "pqn_torso": Run("async_q", _PQN + _CARTPOLE, "max_step", 64, ((3, 4, 1),), code=_LAYERS),
    "ppo_lstm": Run("ppo", _PPO + _CARTPOLE + "--lstm_size=4 --sequence_length=4", "total_steps", 32, ((3, 4),)),
    "ppo_masks": Run("ppo", _PPO + "--env_name=Taxi-v4 --hidden_sizes=2", "total_steps", 32, ((3, 500),), seeded=True),
    "ppo_torso": Run("ppo", _PPO + _CARTPOLE, "total_steps", 32, ((3, 4),), code=_LAYERS),
    "ppo_dict": Run("ppo", _PPO, "total_steps", 32, ((3, 5),), code=_STALL, acts=True),
    "ppo_module": Run(
        "ppo", _PPO, "total_steps", 32, ((3, 5),), code=_STALL | {"network": f"{_OWN}:Joined"}, acts=True
    ),
    "dl2_workload": Run(
        "dl2", "--preset=workload --episode_jobs=10 --perturbations=2 --sl_steps=2", "tot_num_steps", 4, ((3, 11),)
    ),
}
RELEASES = {"8343f4d": _FIRST, "68f799e": _SECOND}
RUNS = _FIRST | _SECOND


def unpack(name, target):
    """Copies a run, and fills in the large arrays that are stored only as a shape and a range."""
    shutil.copytree(FOLDER / name, target, ignore=shutil.ignore_patterns(SEEDED))
    if (listing := FOLDER / name / SEEDED).exists():
        for prefix, large in json.loads(listing.read_text()).items():
            arrays = read_bundle(target / prefix)
            for key, (shape, low, high) in large.items():
                rng = np.random.RandomState(zlib.crc32(key.encode()))  # Unlike Generator's, its stream is frozen.
                arrays[key] = rng.uniform(low, high, shape).astype(np.float32)
            write_bundle(target / prefix, arrays)
    return target


def read_bundle(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {name: reader.get_tensor(name) for name in sorted(reader.get_variable_to_shape_map())}


def write_bundle(prefix, arrays):
    tensors = [tf.constant(array) for array in arrays.values()]
    tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=[*arrays], shape_and_slices=[""] * len(arrays), tensors=tensors)


def prefixes(run_dir):
    return sorted(path.with_suffix("") for path in run_dir.glob("*.index"))


def predict(run, path):
    """The outputs for fixed inputs. Of an LSTM's state, the first few numbers."""
    rng = np.random.RandomState(0)
    inputs = [rng.uniform(0, 2, shape).astype(np.float32) for shape in run.inputs]
    if run.images:
        inputs[0] = (inputs[0] * 127).astype(np.uint8)
    model = tfdist.load_model(path, **run.code)
    outputs = model.predict(*inputs)
    if run.acts:
        outputs["act"] = [model.act(observation)[0] for observation in own_work.stalls()]
    return {name: np.asarray(value)[..., :16].tolist() for name, value in outputs.items()}


def evaluate(run, run_dir):
    limit = [] if run.command == "dl2" else ["--max_episode_steps=3"]
    return helpers.tfdist("evaluate", run_dir, "--episodes=1", *limit, *run.code_flags, "--json").json()


def resume(run, run_dir):
    """Trains for as long again, by the run's own flags.txt."""
    flags = [f"--flagfile={run_dir / 'flags.txt'}", f"--run_dir={run_dir}", f"--{run.budget}={2 * run.steps}"]
    return helpers.tfdist(run.command, *flags)
