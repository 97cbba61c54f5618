"""`tfdist.learn`: any trainer as a function, from an environment to a model."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium

from tfdist.checkpoint import load
from tfdist.cluster import spec
from tfdist.envs.settings import EnvSettings
from tfdist.envs.user_code import live
from tfdist.errors import UserError
from tfdist.settings import Sources, arguments, suggest
from tfdist.settings.stored_code import SCHEDULES
from tfdist.systems import TRAINERS, CustomTrainer, Trainer
from tfdist.tools import models
from tfdist.training import interpreter, run_directory, startup
from tfdist.training.config import STAMP, TrainingConfig
from tfdist.training.hooks import Hook
from tfdist.training.session import Session
from tfdist.training.system import System


def learn(
    trainer: str | type[System[Any]],
    env: str | Callable[..., gymnasium.Env] | None = None,
    *,
    hooks: Sequence[Hook] = (),
    **settings: Any,
) -> Any:
    """Trains as the command `trainer` does, and returns the model. After Ctrl-C it saves, and returns that.

    Args:
        trainer: The name of a command that trains, such as "ppo", or a subclass of `System`.
        env: A Gymnasium id, a class, or a function that makes an environment.
        hooks: They run on the chief.
        **settings: Any of the command's flags. They win over `preset` and `flagfile`. `network` and `env_wrappers` may
            be the functions themselves, and `env_kwargs` a dict. `learning_rate`, `clip_range` and `entropy_weight` may
            be functions of the progress remaining, from 1 to 0. Without `run_dir`, each call starts a new run.

    Returns:
        What `load_model` gives for the run's folder, or the checkpoint of a system that has no `model_class`. A task of
        a cluster that is not its chief exits instead.

    Raises:
        UserError: The arguments cannot work.
        TfdistError: The run cannot go on. Its newest checkpoint is whole.
        KeyboardInterrupt: Ctrl-C came before there was anything to save.
    """
    command = _trainer(trainer)
    if not isinstance(hooks, Sequence):
        hooks = [hooks]
    if classes := [hook.__name__ for hook in hooks if isinstance(hook, type)]:
        raise UserError(f"hooks takes objects, not classes: write {classes[0]}()")
    settings = _with_schedules(command, live.named(settings | _env_settings(command, env, settings)))
    sources: Sources[Any] = arguments.from_keywords(command.settings(), command.name, settings)
    config, witness = sources.resolve(), _RunDirHook()
    if not getattr(config, "is_train", True):
        raise UserError("is_train=False trains nothing. tfdist.load_model loads a run.")
    # A number replaces the function of the run that is resumed, even if it equals the number that the run stores.
    stored = startup.stored_settings(command.name, config) if config.names_its_folder else {}
    sources = sources.giving(**{flag: "" for name, flag in SCHEDULES.items() if name in settings and stored.get(flag)})
    handed_over = {flag: value for flag, value in settings.items() if _names_in(value)}
    with _new_folder(command.name, config) as place:
        if cluster := spec.resolve(config, sources):
            objects = _from_this_process(config) | _objects(settings)
            interpreter.run(functools.partial(command.train, sources.giving(**place)), [*hooks, witness], objects)
            if cluster.me and not cluster.leads:
                sys.exit()
        else:
            command.train(sources.giving(**place, **handed_over), [*hooks, witness])
    if witness.run_dir is None:
        raise KeyboardInterrupt
    checkpoint = load(witness.run_dir)
    model = command.model(checkpoint.settings)
    return models.build(model, checkpoint, handed_over | {"trust_code": True}) if model else checkpoint


@contextlib.contextmanager
def _new_folder(trainer: str, config: TrainingConfig) -> Iterator[dict[str, str]]:
    """The flag that gives a run without a folder a new one.

    The default folder would resume, although a notebook may have edited its environment under the same name. The new
    one is made at once, so that calls side by side get one each, and is removed if nothing is written there.
    """
    if config.names_its_folder:
        yield {}
        return
    pattern = f"runs/{trainer}/{STAMP}-seed{config.seed}"
    while True:
        folder = Path(pattern.replace(STAMP, run_directory.new_stamp(pattern)))
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"cannot use {folder} for the run: {error.strerror}") from None
        break
    try:
        yield {"run_dir": str(folder)}
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


class _RunDirHook(Hook):
    """Notes the run's folder, which the trainer may choose by itself."""

    run_dir: Path | None = None

    def end(self, session: Session) -> None:
        self.run_dir = session.run_dir


def _trainer(trainer: object) -> Trainer:
    if isinstance(trainer, type) and issubclass(trainer, System):
        return CustomTrainer(trainer)
    if not isinstance(trainer, str) or trainer not in TRAINERS:
        hint = suggest(str(trainer), TRAINERS)
        raise UserError(f"the trainers are {', '.join(TRAINERS)} and subclasses of System, not {trainer!r}.{hint}")
    return TRAINERS[trainer]


def _env_settings(command: Trainer, env: object, settings: dict[str, Any]) -> dict[str, Any]:
    """The flags that choose `env`."""
    if env is None:
        return {}
    if "env_name" not in (settings_class := command.settings()).flags():
        raise UserError(f"{command.name} has a simulator of its own, and takes no environment")
    if "env_name" in settings:
        raise UserError("give the environment as env or as env_name, not both")
    beside = settings_class.for_gymnasium if issubclass(settings_class, EnvSettings) else {}
    return {**beside, **settings, "env_name": env}


def _with_schedules(command: Trainer, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with each function of the progress named by the flag of its schedule."""
    flags, settings = command.settings().flags(), dict(settings)
    possible = {name: flag for name, flag in SCHEDULES.items() if flag in flags}
    for name in [name for name, value in settings.items() if callable(value)]:
        if (flag := possible.get(name, name)) not in possible.values():
            others = f"Only these can: {', '.join(possible)}" if possible else "None of its settings can"
            raise UserError(f"{name} cannot be a function of the progress in {command.name}. {others}.")
        settings[flag] = live.Name.of(settings.pop(name), flag)
    return settings


def _names_in(value: object) -> list[live.Name]:
    return [item for item in (value if isinstance(value, tuple) else [value]) if isinstance(item, live.Name)]


def _objects(settings: dict[str, Any]) -> dict[str, Any]:
    """The classes and functions among the settings, by name."""
    return {str(name): name.thing for value in settings.values() for name in _names_in(value)}


def _from_this_process(config: TrainingConfig) -> dict[str, Any]:
    """What a fresh interpreter cannot import: the ids that are registered here, and what flags name in `__main__`."""

    def in_main(name: object) -> Any:
        module, _, attribute = str(name).rpartition(":")
        return getattr(sys.modules[module], attribute, None) if module == live.MAIN else None

    env_name, registered = getattr(config, "env_name", ""), {}
    for name, known in gymnasium.registry.items():
        known = dataclasses.replace(known, entry_point=in_main(known.entry_point) or known.entry_point)
        try:
            registered[name] = interpreter.dumps(known, name)
        except UserError:
            if name == env_name:
                raise
    names = [env_name, getattr(config, "network", ""), *getattr(config, "env_wrappers", ())]
    names += [getattr(config, flag, "") for flag in SCHEDULES.values()]
    return {live.REGISTRY: registered} | {name: thing for name in names if (thing := in_main(name))}
