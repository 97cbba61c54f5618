"""`model.act` on batches, beside single calls and beside the function that an export holds."""

import concurrent.futures

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from tests.helpers import untrained
from tfdist import UserError, checkpoint, load_checkpoint, load_model

ROWS = 3
IMAGE = spaces.Box(0, 255, (84, 84, 3), np.uint8)
SPACES = {
    "numbers": spaces.Box(-1, 1, (4,)),
    "tuple": spaces.Tuple([spaces.Discrete(4, start=2)] * ROWS),
    "parts": spaces.Dict(picture=IMAGE, cell=spaces.Discrete(3), action_mask=spaces.MultiBinary(5)),
    "image": IMAGE,
    "thought": spaces.Box(0, 9, (20,)),
}
ACTIONS = {"one": spaces.Discrete(5, start=1), "several": spaces.MultiDiscrete([2, 3]), "box": spaces.Box(0, 9, (2,))}
RUNS = {
    "ppo": ("numbers", "box", ["ppo"]),
    "ppo_tuple": ("tuple", "several", ["ppo", "--lstm_size=4"]),
    "a3c_parts": ("parts", "one", ["a3c", "--lstm_size=4", "--subtract_background"]),
    "q_history": ("numbers", "one", ["async_q", "--history_length=3"]),
    "q_image": ("image", "one", ["async_q"]),
    "unreal": ("image", "one", ["unreal", "--env_type=gym", "--preset=a3c"]),
    "thought": ("thought", None, ["thought_game", "--preset=add_bn"]),
}


class Spaces(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = SPACES[observations], ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model of each kind by its name. Noise on the fresh weights makes its actions depend on what it sees."""
    made = {}

    def model(name):
        if name not in made:
            observations, actions, line = RUNS[name]
            kwargs = f'--env_kwargs={{"observations": "{observations}", "actions": "{actions}"}}'
            where = [f"--env_name={__name__}:Spaces", kwargs] if actions else []
            saved = load_checkpoint(folder := untrained(tmp_path_factory.mktemp(name), *line, *where))
            rng, arrays = np.random.default_rng(0), dict(saved.arrays)
            for key, x in saved.arrays.items():
                if x.ndim > 1 and "background" not in key:
                    arrays[key] = (x + rng.normal(0, (x.size / x.shape[-1]) ** -0.5, x.shape)).astype(x.dtype)
            checkpoint.write(saved.replace(arrays=arrays))
            made[name] = load_model(folder)
        return made[name]

    return model


def draw(space):
    """Some observations, as a list and as a `VectorEnv` would give them."""
    singles = [space.sample() for _ in range(ROWS)]
    return singles, concatenate(space, singles, create_empty_array(space, ROWS))


@pytest.mark.parametrize("name", RUNS)
def test_a_batch_acts_as_its_rows_do_and_as_the_export_does(name, models):
    model, space = models(name), SPACES[RUNS[name][0]]
    acting, weights = model.acting(), {key: tf.constant(x) for key, x in model.serving().weights.items()}
    space.seed(0)
    state, states, rewards = None, [None] * ROWS, np.float32([0.5, -1, 0.25])
    for starts in ([True] * ROWS, [False] * ROWS, [False, True, False]):
        singles, batch = draw(space)
        inputs, _ = acting.checked_inputs(batch, state, ..., rewards, starts)
        exported = acting.function(weights, {key: tf.constant(x) for key, x in inputs.items()})
        earlier, copied = state, np.copy(state)
        actions, state = model.act(batch, state, reward=rewards, episode_start=starts)
        np.testing.assert_array_equal(earlier, copied)
        np.testing.assert_allclose(actions, exported["action"], atol=1e-4)
        assert actions.dtype == exported["action"].numpy().dtype and (state is None) == (not acting.state_size)
        if state is not None:
            np.testing.assert_allclose(state, exported["next_state"], atol=1.01 if name == "q_image" else 1e-4)
        for row, (observation, start) in enumerate(zip(singles, starts, strict=True)):
            arguments = {} if start else {"state": states[row], "reward": rewards[row]}
            action, states[row] = model.act(observation, **arguments)
            np.testing.assert_allclose(action, actions[row], atol=1e-4)
            if state is not None:
                np.testing.assert_allclose(states[row], state[row], atol=1e-4)


def test_each_row_keeps_to_its_own_mask(models):
    singles, batch = draw(SPACES["parts"])
    for row, single in enumerate(singles):
        single["action_mask"] = batch["action_mask"][row] = np.eye(5, dtype=np.int8)[row + 2]
    model = models("a3c_parts")
    assert model.act(batch)[0].tolist() == model.act(singles, greedy=False)[0].tolist() == [3, 4, 5]
    assert model.act(batch, None, [[1, 0, 0, 0, 0], None, None])[0].tolist() == [1, 4, 5]
    masks = np.array([[1, 0, 0, 0, 1], [0, 1, 1, 0, 0], [0, 1, 0, 1, 0]])
    assert models("ppo_tuple").act(draw(SPACES["tuple"])[1], None, masks)[0].tolist() == [[0, 2], [1, 0], [1, 1]]


def test_a_batch_in_a_doubtful_or_wrong_form_is_refused(models):
    model, (singles, batch) = models("ppo_tuple"), draw(SPACES["tuple"])
    for doubtful in (singles, tuple(singles), np.array(singles), list(batch)):
        with pytest.raises(UserError, match="rows cannot be told from its parts"):
            model.act(doubtful)
    for arguments, words in [
        ({"observation": (*batch[:2], batch[2][:1])}, "same first axis"),
        ({"observation": (*batch[:2], np.array([2, 3, 6]))}, "has 6, outside 2 to 5"),
        ({"observation": tuple(part[:0] for part in batch)}, "is empty"),
        ({"state": model.act(singles[0])[1]}, r"the shape \[3, 8\]"),
        ({"action_mask": [1] * 5}, "list of 3 masks"),
        ({"episode_start": [True]}, "episode_start must be 3"),
    ]:
        with pytest.raises(UserError, match=words):
            model.act(**{"observation": batch} | arguments)


def test_draws_follow_from_a_seed_on_any_thread(models):
    model, observation = models("ppo"), np.zeros(4)

    def actions(rng):
        return [model.act(observation, greedy=False, rng=rng)[0].tolist() for _ in range(50)]

    alone = [actions(np.random.default_rng(seed)) for seed in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert list(threads.map(actions, map(np.random.default_rng, range(4)))) == alone
    assert alone[0] != alone[1]
    np.random.seed(3)
    first, second = actions(None), actions(None)
    np.random.seed(3)
    assert actions(None) == first != second
