"""PPO learns noughts and crosses against its own earlier selves: python self_play.py"""

import gymnasium
import numpy as np

import tfdist

LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])
MODELS = {}  # By path. All the environments of a worker share them.


class Noughts(gymnasium.Env):
    """The board has 1 for the agent's marks, and -1 for its opponent's. Either of them may begin."""

    observation_space = gymnasium.spaces.Box(-1, 1, (9,))
    action_space = gymnasium.spaces.Discrete(9)
    opponents = ()  # Checkpoints, which the hook sets. Evaluations never get any, and so play against chance.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(9, np.float32)
        MODELS.update({path: tfdist.load_model(path) for path in self.opponents if path not in MODELS})
        self.opponent = MODELS[self.np_random.choice(self.opponents)] if self.opponents else None
        if self.np_random.random() < 0.5:
            self.reply()
        return self.board.copy(), {}

    def step(self, action):
        self.board[action] = 1
        if not self.winner() and not self.board.all():
            self.reply()
        return self.board.copy(), self.winner(), bool(self.winner() or self.board.all()), False, {}

    def reply(self):
        if self.opponent:
            cell, _ = self.opponent.act(-self.board, None, self.action_masks(), greedy=False, rng=self.np_random)
        else:
            cell = self.np_random.choice(self.action_masks().nonzero()[0])
        self.board[cell] = -1

    def action_masks(self):
        return self.board == 0

    def winner(self):
        sums = self.board[LINES].sum(axis=1)
        return float(3 in sums) - float(-3 in sums)


class League(tfdist.Hook):
    """Adds the present policy to the opponents at once, and then every 20,000 steps."""

    def before_run(self, session):
        opponents = session.state.setdefault("opponents", [])  # The state is saved, so a resume goes on with them.
        if session.step >= 20_000 * len(opponents):
            # The run's own checkpoints are deleted as they get old, but one with a name of yours stays.
            opponents.append(str(session.save(f"opponent-{len(opponents)}")))
            session.envs.set_attr("opponents", opponents)


settings = {"total_steps": 100_000, "learning_rate": 0.001, "eval_every": 20_000, "eval_episodes": 500}
tfdist.learn("ppo", Noughts, hooks=[League()], run_dir="runs/noughts", eval_clip=False, **settings)
