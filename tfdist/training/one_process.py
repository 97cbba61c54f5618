"""Training without a cluster: the workers are threads, and no supervisor stands by to replace one that hangs."""

import contextlib
import dataclasses
from typing import NoReturn

from tfdist.cluster import devices, schedulers, tensorflow_setup
from tfdist.cluster.config import usable_cores
from tfdist.cluster.executor import Executor
from tfdist.cluster.host import catching_exit
from tfdist.cluster.supervisor import CoordinatorExit
from tfdist.cluster.thread_executor import ThreadExecutor
from tfdist.console import log
from tfdist.errors import TfdistError
from tfdist.nn import seeding
from tfdist.process import children, hangs, signals, watchdog
from tfdist.training import loop
from tfdist.training.config import TrainingConfig
from tfdist.training.hooks import Hook
from tfdist.training.saving import CheckpointSaverHook
from tfdist.training.session import Session
from tfdist.training.stop import StopState


def run(launch: loop.Launch) -> int:
    """Trains, and returns the exit status."""

    def connect(config: TrainingConfig, size: int) -> ThreadExecutor:
        if is_command:
            devices.claim(config.device, size, rank=0)
        return executor

    def on_hang(thread: int, call: watchdog.Call) -> None:
        if not executor.has(thread):
            interrupt(thread, call)
        elif call.thread == thread:
            executor.replace(call)
        else:  # A worker's helper thread has hung. It cannot be left behind, since Python would wait for it at exit.
            rescue.save_and_exit(thread, call)

    if is_command := tensorflow_setup.command_folder.get():
        # All workers share the process's one pool of threads, so it gets all the cores and not one worker's share.
        tensorflow_setup.claim_devices(
            usable_cores(), gpu=None if launch.config.device == "cpu" else 0, callers=launch.workers
        )
    with contextlib.ExitStack() as stack:
        stop = stack.enter_context(contextlib.closing(StopState()))
        stop.listen(signals.STOP)
        stack.enter_context(tensorflow_setup.one_blas_thread())
        stack.enter_context(seeding.preserved())
        stack.enter_context(catching_exit())
        died = f"tfdist: the process has died. Running again resumes from the newest checkpoint in {launch.named.path}."
        timeout, rescue = launch.config.step_timeout, _RescueHook()
        interrupt = stack.enter_context(hangs.interrupting(timeout, otherwise=rescue.save_and_exit))
        executor = ThreadExecutor(launch.system, launch.workers)
        stack.enter_context(hangs.watching("The run", timeout, on_hang, last_words=died))
        stack.callback(executor.close)
        launch = dataclasses.replace(launch, hooks=[*launch.hooks, rescue])
        is_finished = _run_through_hangs(launch, connect, stop) is CoordinatorExit.FINISHED
    return 0 if is_finished else schedulers.exit_status(stop.first_signal)


def _run_through_hangs(launch: loop.Launch, connect: loop.Connect, stop: StopState) -> CoordinatorExit:
    """Runs the loop, and begins again if it hangs before it has workers, as in finding an environment's spaces."""
    tries = 0

    def connect_once(config: TrainingConfig, size: int) -> Executor:
        nonlocal tries
        tries = launch.config.max_env_restarts
        return connect(config, size)

    while True:
        try:
            return loop.run(launch, connect_once, stop)
        except watchdog.HungError as error:
            if (tries := tries + 1) > launch.config.max_env_restarts:
                raise
            watchdog.be_patient()
            log.warning(f"Starting again, since {error}.")


class _RescueHook(Hook):
    """The last resort of one process, whose hung call can be neither interrupted nor left behind."""

    def __init__(self) -> None:
        self._session: Session | None = None

    def after_create_session(self, session: Session) -> None:
        self._session = session

    def end(self, session: Session) -> None:
        self._session = None

    def save_and_exit(self, _: int, call: watchdog.Call) -> NoReturn:
        def save() -> NoReturn:
            if self._session:
                CheckpointSaverHook(max_to_keep=None).save(self._session, keep=True)
            advice = "It is saved, and running again resumes. A cluster would have replaced the worker and gone on."
            raise TfdistError(f"the run {call}, which one process cannot interrupt. {advice if self._session else ''}")

        children.run_and_exit(save)
