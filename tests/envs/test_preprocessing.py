"""The NumPy and the TensorFlow form of each step agree, after a trip through a run's settings."""

import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from tests.async_q.tasks import Constant
from tfdist.envs.preprocessing import steps
from tfdist.envs.preprocessing.parts import Part, find_images
from tfdist.envs.preprocessing.steps import Preprocessing
from tfdist.envs.preprocessing.wrapper import preprocess
from tfdist.envs.settings import EnvSettings
from tfdist.envs.structure import leaves, part_of
from tfdist.rl import preprocessing as graph

RGB, PLANES = spaces.Box(0, 255, (2, 20, 30, 3), np.uint8), spaces.Box(0, 1, (5, 24, 18), np.float32)
NUMBERS = spaces.Dict(level=spaces.Discrete(3, start=1), speed=spaces.Box(0, 9, (2, 2)))


@pytest.mark.parametrize(
    ("space", "declared", "tolerance"),
    [
        (RGB, [steps.Grey(), steps.Stack(3)], 0),
        (RGB, [steps.Grey(), steps.Resize(8, 12, "pillow")], 1),
        (RGB, [steps.NewestRgb(3), steps.Resize(25, 11, "opencv")], 1e-3),
        (spaces.Box(0, 255, (20, 30), np.uint8), [steps.NewestRgb(1)], 0),
        (PLANES, [steps.TruncatePixels()], 0),
        (PLANES, [steps.RoundPixels()], 0),
        (spaces.Tuple([PLANES, NUMBERS, RGB]), [steps.RoundPixels(), steps.Resize(7, 7, "area")], 1),
        (NUMBERS, [steps.Flatten(), steps.Scale(9), steps.Stack(2)], 1e-6),
    ],
)
def test_both_forms_give_the_network_the_same_input(space, declared, tolerance):
    space.seed(0)
    env = Constant(space, space.sample())
    layouts = find_images(env)
    preprocessing = Preprocessing([Part.of(keys, leaf, layouts.get(keys)) for keys, leaf in leaves(space)], declared)
    stored = Preprocessing.from_settings(EnvSettings.from_dict(json.loads(json.dumps(preprocessing.as_settings()))))
    assert stored == preprocessing

    wrapped = preprocess(env, preprocessing)
    expected, state = wrapped.reset()[0], [tf.zeros([1, graph.state_size(stored, wrapped.observation_space.shape)])]
    for _ in range(3):
        raw = [tf.constant(np.asarray(part_of(env.observation, part.keys))[None]) for part in stored.parts]
        images, numbers, state = graph.preprocess(stored, raw, *state)
        actual = [x[0] for x in (images, numbers) if x is not None]
        assert expected in wrapped.observation_space
        for ours, theirs in zip(actual, expected if isinstance(expected, tuple) else [expected], strict=True):
            np.testing.assert_allclose(ours, np.float32(theirs), rtol=0, atol=tolerance, strict=True)
        env.observation = space.sample()
        expected = wrapped.step(0)[0]
