"""`tfdist source_game`: PPO in StarCraft II or a stand-in for it, usually from a thought-game policy.

A worker keeps the samples that it has played, so that none has to pass through the chief.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdist.checkpoint import Checkpoint
from tfdist.cluster.collectives import Peers
from tfdist.cluster.worker import WorkerContext
from tfdist.console import log
from tfdist.envs.factory import find_spec
from tfdist.envs.settings import EnvSettings
from tfdist.envs.starcraft.settings import STARCRAFT, StarCraftSettings
from tfdist.envs.wrappers.normalisation import Normalisers
from tfdist.errors import UserError
from tfdist.nn.layout import Arrays
from tfdist.rl import data_parallel
from tfdist.rl.environments.base import findings
from tfdist.rl.system import GymnasiumSystem
from tfdist.settings import Sources, suggest
from tfdist.thought_sc2 import input_scale, legacy, network
from tfdist.thought_sc2.config import TRAINED_SUMS
from tfdist.thought_sc2.network import CONTROLLER, POLICY, RESNET
from tfdist.thought_sc2.rollouts import Played, Series
from tfdist.thought_sc2.source_game import arenas
from tfdist.thought_sc2.source_game.config import SourceGameConfig
from tfdist.thought_sc2.trainer import AgentTrainer
from tfdist.thought_sc2.worker import OLD, AgentWorker, can_rotate, drawn_rows, rotation
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import Report

_INITIAL_TYPES = ("original", "normal", "xavier", "he", "zeros")
# A resumed run keeps these settings. A new run that only starts from its weights takes the defaults, like the original.
_OF_THE_RUN = {"env_name", "training", *EnvSettings.flags(), *StarCraftSettings.flags()}
_ADDED_LAYERS = (
    f"{CONTROLLER}/DenseLayer3/",
    f"{CONTROLLER}/output/add_output_layer/",
    f"{RESNET}/",
    *(f"{CONTROLLER}/{kind}" for kind in TRAINED_SUMS),
)
# A transfer keeps this, since weights that were learnt on scaled inputs are too small for Adam's steps on raw ones.
_CARRIED_OVER = ("scale_inputs",)
_TRANSFER = "transfer_from"  # Among the settings of a checkpoint that is being transferred, its `legacy.family`.


class SourceGameWorker(AgentWorker[SourceGameConfig]):
    """Plays in an arena, which it keeps from one iteration to the next."""

    def __init__(self, config: SourceGameConfig, context: WorkerContext) -> None:
        self._normalisers = Normalisers(learning=config.training)
        # The arena is opened first, so that a missing game is reported before the network is compiled.
        self._arena = context.closing(arenas.open_arena(config, self._normalisers, label=f"worker {context.index}: "))
        if context.index == 0:
            log.info(arenas.describe_reading(config))
        super().__init__(config, context, masked=isinstance(self._arena, arenas.GymnasiumArena))
        self._kept: list[Arrays] = []
        learns_alone = data_parallel.learns_alone(context, config.learners, self.sharing_pays(context.count))
        if config.training and (config.exchange_period > 0 or learns_alone):  # It expects calls of `update`.
            self._learner.warm_up()

    def collect(self, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Each share also has the run's `statistics`, and the first result also has this worker's `findings`."""
        self._normalisers.load(shares[0]["statistics"])
        collected = super().collect([{name: share[name] for name in Series._fields} for share in shares], difficulty)
        collected[0]["findings"] = findings(self._normalisers, self._arena.mask_sizes)
        return collected

    def _play(self, series: list[Series], difficulty: int) -> list[Played]:
        return self._arena.play(self.predict, series)  # The difficulty never changes, and the arena has it.

    def sharing_pays(self, workers: int) -> bool:
        """Whether that many workers would take a step sooner by sharing its minibatch than one would alone."""
        return data_parallel.pays(self._network, self.config.batch_size, workers)

    def collect_and_keep(self, peers: Peers, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        """Plays this worker's part of the shares, and keeps their samples.

        In the results, `samples` is only their address: this worker's rank, and the share's place among its own.
        """
        self._kept = []
        own = [shares[i] for i in np.array_split(range(len(shares)), peers.count)[peers.rank]]
        collected = self.collect(own, difficulty) if own else []
        if self.config.training:
            self._kept = [share["samples"] for share in collected]
        return [{**share, "samples": (peers.rank, place)} for place, share in enumerate(collected)]

    def update_kept(self, peers: Peers, jobs: list[dict[str, Any]], learners: str) -> dict[str, np.ndarray] | None:
        """`update`, on the shares that the workers have kept. The first worker returns the losses."""
        losses = None
        if learners == "all":
            losses = self._update_together(peers, jobs)
        elif kept := peers.gather(self._kept):
            losses = self.update([{**job, "samples": kept[job["samples"][0]][job["samples"][1]]} for job in jobs])
        data_parallel.push_once(peers, self.context)
        return losses if peers.rank == 0 else None

    def _update_together(self, peers: Peers, jobs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
        """Each minibatch comes from one share, so the worker that keeps the share sends every worker a shard of it."""
        steps = [(job["samples"], rows) for job in jobs for rows in drawn_rows(job, self.config)]
        rates = np.concatenate([job["rates"] for job in jobs])
        if can_rotate(jobs, self.config):
            steps = [steps[i] for i in rotation(jobs)]
        for ((keeper, place), rows), rate in zip(steps, rates, strict=True):
            shards = np.array_split(rows, peers.count)
            samples = self._kept[place] if peers.rank == keeper else {}
            part = peers.exchange([{name: array[own] for name, array in samples.items()} for own in shards])[keeper]
            weight = len(shards[peers.rank]) / len(rows)
            losses = self._learner.update_together(
                peers, input_scale.scaled(part, self.config.scale_inputs), weight, rate
            )
        return losses


class SourceGame(GymnasiumSystem[SourceGameConfig], AgentTrainer[SourceGameConfig]):
    """The real-game trainer."""

    name = "source_game"
    config_class = SourceGameConfig
    worker_class = SourceGameWorker
    _learners: str | None = None  # `--learners`, once the first update has resolved it.

    @classmethod
    def warm_start(cls, config: SourceGameConfig) -> Checkpoint | None:
        if (checkpoint := legacy.load_restored(config, config.load_latest)) is None:
            return None
        # A transfer puts a thought-game policy into a network with additions. Any other restore loads every variable.
        is_extended = config.ob_space_add or config.act_space_add or config.add_image
        if is_extended and (config.restore_from, config.restore_to) == ("mini", "source"):
            return _base_policy(checkpoint)
        settings = {name: value for name, value in checkpoint.settings.items() if name not in _OF_THE_RUN}
        return checkpoint.replace(settings=settings)

    @classmethod
    def derive(
        cls, config: SourceGameConfig, checkpoint: Checkpoint | None, sources: Sources[SourceGameConfig]
    ) -> SourceGameConfig:
        if config.debug_mode or not config.on_server:
            limit = SourceGameConfig.max_agent_steps
            config = config.replace(parallel=1, thread_num=1, num_for_update=1, max_iters=1, max_agent_steps=limit)
        _warn_of_doubtful_flags(config)
        if not config.ob_space_add:  # The original only builds the ResNet beside added inputs.
            config = config.replace(add_image=False)
        if checkpoint is None:
            if config.restore_model:
                sources.refuse(["restore_model"], "needs --restore_model_path, since it has no default here")
            return config
        if checkpoint.command != cls.name:  # The runtime only inherits from this command's own checkpoints.
            config = config.replace(**sources.over(checkpoint.settings).stored)
        if family := checkpoint.settings.get(_TRANSFER):
            _announce_transfer(config, sources, family)
        return legacy.match(config, checkpoint, sources, additions=not family)

    def restore(self, checkpoint: Checkpoint, resuming: bool) -> Checkpoint:
        training = self.config.training
        if resuming and checkpoint.settings.get("training", training) != training:
            raise UserError(
                f"{checkpoint.path.parent} is a run with --training={not training}, and the two kinds of curve do not "
                f"mix. Choose another --run_dir, with --restore_from=source --restore_model_path={checkpoint.path}"
            )
        if _TRANSFER in checkpoint.settings:
            checkpoint = checkpoint.replace(arrays={**checkpoint.arrays, **_fresh_layers(self.config)})
        return super().restore(checkpoint, resuming)

    @property
    def last_step(self) -> int:
        return self.config.max_iters

    def hooks(self) -> Sequence[Hook]:
        savers = [legacy.keep_best_hook(), legacy.KeepLatestHook()] if self.config.training else []
        return [legacy.IterationLogHook(), legacy.WinRatesHook(), *savers]

    def difficulty(self, session: Session) -> int:
        return self.config.level

    def learning_rates(self, minibatches: np.ndarray) -> np.ndarray:
        """The rate falls as the square root of what is left of `decay_steps`. With 0 of those, it is constant."""
        config, final = self.config, self.config.final_rate_fraction
        decay_steps = config.decay_steps if config.ob_space_add else 0  # The original decays only with added inputs.
        left = np.sqrt(1 - np.minimum(minibatches / decay_steps, 1)) if decay_steps else np.ones(minibatches.shape)
        return (config.learning_rate * (final + (1 - final) * left)).astype(np.float32)

    def collect(self, session: Session, shares: list[dict[str, Any]], difficulty: int) -> list[dict[str, Any]]:
        shares = [{**share, "statistics": self.statistics} for share in shares]
        if self.config.exchange_period and self.config.training:  # Any worker may get any share's job, via the chief.
            collected = super().collect(session, shares, difficulty)
        else:
            units = session.submit_each(
                "collect_and_keep", reads=self._policy_groups, with_peers=True, shares=shares, difficulty=difficulty
            )
            collected = [share for result in session.wait(units) for share in result]
        for share in collected:
            if "findings" in share:
                self.take_in(session, share["findings"])
        return collected

    def update(self, session: Session, shares: Sequence[dict[str, Any]]) -> tuple[dict[str, Any], int]:
        return super().update(session, shares) if self.config.training else ({}, 0)

    def run_jobs(self, session: Session, jobs: list[dict[str, Any]]) -> dict[str, Any]:
        if self.config.exchange_period:
            return super().run_jobs(session, jobs)
        self._learners = self._learners or data_parallel.choose(session, self.config.learners, pools=True)
        units = session.submit_each(
            "update_kept", reads=[OLD], trains=self._policy_groups, with_peers=True, jobs=jobs, learners=self._learners
        )
        return session.wait(units)[0]

    def step(self, session: Session) -> Report:
        report = super().step(session)
        rate = self.scheduled_rate(session.step, session.state)
        return dataclasses.replace(report, extras={**report.extras, "learning_rate": rate})


def _warn_of_doubtful_flags(config: SourceGameConfig) -> None:
    if config.add_image and not config.ob_space_add:
        log.warning("--add_image has no effect with --ob_space_add=0.")
    if config.initial_type not in _INITIAL_TYPES:
        hint = suggest(config.initial_type, _INITIAL_TYPES)
        log.warning(f"--initial_type={config.initial_type} makes every fresh weight zero.{hint}")
    if find_spec(config.env_name).id == STARCRAFT and config.agent_race != "P":
        log.warning(f"the macros build Protoss units, so --agent_race={config.agent_race} will hardly play.")


def _base_policy(checkpoint: Checkpoint) -> Checkpoint:
    """What a transfer takes from a checkpoint: the policy, without added layers, optimiser and counters."""
    settings = {name: value for name, value in checkpoint.settings.items() if name in _CARRIED_OVER}
    settings[_TRANSFER] = legacy.family(checkpoint)
    checkpoint = legacy.modernise(checkpoint)
    policy = {name: array for name, array in checkpoint.arrays.items() if name.startswith(POLICY)}
    base = {name: array for name, array in policy.items() if not name.startswith(_ADDED_LAYERS)}
    if len(base) < len(policy):
        log.warning(f"a transfer leaves out the added layers of {checkpoint.path}. --restore_from=source loads them.")
    checkpoint.require_all_used(policy)
    return Checkpoint(checkpoint.path, base, settings=settings)


def _fresh_layers(config: SourceGameConfig) -> Arrays:
    """The weights that a transfer does not take from the checkpoint."""
    layers = _ADDED_LAYERS if config.partial_restore else (*_ADDED_LAYERS, f"{CONTROLLER}/output/")
    fresh = input_scale.to_raw(network.initial_weights(config), config.scale_inputs)
    return {name: array for name, array in fresh.items() if name.startswith(layers)}


def _announce_transfer(config: SourceGameConfig, sources: Sources[SourceGameConfig], family: str) -> None:
    image = ", and the minimap" if config.add_image else ""
    log.info(
        f"The transfer adds fresh layers for {config.ob_space_add} inputs and {config.act_space_add} actions{image}."
    )
    if family == "2019":
        doubt = "that is not the network of the 2019 eval_mini_srcgame.py, which adds none. --preset=2019 is."
        sources.warn(doubt, unless=("ob_space_add", "act_space_add", "network"))
