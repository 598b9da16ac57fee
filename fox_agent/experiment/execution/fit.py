"""Train one agent with Lightning, keeping its best checkpoint and one to resume from."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.loggers import TensorBoardLogger

from fox_agent.agent.c51 import C51
from fox_agent.agent.checkpoint import format as stored
from fox_agent.agent.lightning.checkpoint import AtomicCheckpointIO
from fox_agent.errors import DiskFullError
from fox_agent.experiment.data.dataset import Dataset
from fox_agent.experiment.data.desk_bars import DeskBars
from fox_agent.experiment.devices import claimed_device
from fox_agent.experiment.execution.agents import make_agent
from fox_agent.experiment.execution.progress import Callback, Status
from fox_agent.experiment.interrupts import Stopped
from fox_agent.experiment.isolation import DISK_FULL, isolated, quiet_trainer
from fox_agent.experiment.messages import Message
from fox_agent.experiment.store.checkpoints import checkpoint_errors, verify_checkpoint
from fox_agent.experiment.store.folder import Job, RunFolder
from fox_agent.experiment.store.layout import JOB_FILES
from fox_agent.io import checksums
from fox_agent.io.files import write_json

_BEST_KEY = "fox_agent_choice"
_STATUS_SECONDS = 0.25
_ATOM_RANKS = np.linspace(0, 1, 11)  # The atoms that the learning curve records.


def fit(run: RunFolder, job: Job, report: Callback, must_stop: Callable[[], bool]) -> None:
    """Train ``job`` from its last checkpoint, if it has one, to the end of its budget."""
    if must_stop():
        raise Stopped
    with isolated(run.config.run.threads), quiet_trainer:
        agent, settings = _agent(run, job), run.config.run
        with claimed_device(agent, settings.accelerator, settings.precision) as device:
            _fit(run, job, agent, _JobCallback(run, job, report, must_stop), device)


def _fit(run: RunFolder, job: Job, agent: C51, callback: _JobCallback, device: Any) -> None:
    config, folder = run.config, run.job_folder(job)
    folder.mkdir(parents=True, exist_ok=True)
    best, last = folder / "best.ckpt", folder / "last.ckpt"
    # best.ckpt stores its own score, since after a crash it may be newer than last.ckpt.
    callback.best = _read_checkpoint(best, agent).get(_BEST_KEY) if best.exists() else None
    if last.exists():
        _read_checkpoint(last, agent)
    trainer = Trainer(
        max_epochs=config.epochs,
        **device,
        precision=config.run.precision,
        gradient_clip_val=config.run.gradient_clip_val,
        callbacks=[callback],
        plugins=[_CheckpointIOWithExtras()],
        logger=TensorBoardLogger(folder, name="", version="", default_hp_metric=False),
        limit_val_batches=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with checksums.rewriting(folder, JOB_FILES):
        try:
            with _reporting_full_disk(run):
                trainer.fit(agent, ckpt_path=last if last.exists() else None, weights_only=True)
        except SystemExit as ending:  # Lightning's answer to a second Ctrl-C, with status 1.
            if isinstance(ending.__context__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise
        agent.drop_replay()  # Free it now, not at the next garbage collection.
        summary = {
            "epochs": config.epochs,
            "best": callback.best,
            "device": str(trainer.strategy.root_device),
            "update_path": agent.update_path,
            **callback.state_dict(),
        }
        write_json(folder / "training.json", summary)


def check_resumable(run: RunFolder, job: Job) -> None:
    """Refuse to extend a finished job if either of its checkpoints is missing or damaged."""
    with isolated(run.config.run.threads):
        agent = _agent(run, job)
        for name in ("best.ckpt", "last.ckpt"):
            _read_checkpoint(run.job_folder(job) / name, agent)


@contextmanager
def _reporting_full_disk(run: RunFolder) -> Iterator[None]:
    """Report a full disk with the run's path, since TensorBoard's error names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        raise DiskFullError(
            Message(
                f"{error.filename or run.path}: {os.strerror(error.errno)}. Earlier checkpoints "
                "are intact. Free some space, and then: ",
                run.how_to_resume,
            )
        ) from error


def _read_checkpoint(path: Path, agent: Any) -> dict[str, Any]:
    """Read and validate a checkpoint, so that a bad one is refused and never overwritten."""
    with checkpoint_errors(path):
        checkpoint = stored.read(path)
        part = stored.agent_part(checkpoint)
        # Leave out the training state, which the agent would adopt.
        agent.on_load_checkpoint(checkpoint | {stored.KEY: part | {"training": None}})
        verify_checkpoint(path)
    return checkpoint


def _agent(run: RunFolder, job: Job) -> C51:
    return make_agent(
        run.config, job, Dataset.load(run) if run.config.trades else DeskBars.load(run)
    )


class _CheckpointIOWithExtras(AtomicCheckpointIO):
    """Merges ``storage_options`` into a checkpoint. Lightning has no hook for weights-only ones."""

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        stored.write(checkpoint | (storage_options or {}), path)


class _JobCallback(Checkpoint):
    """Validates, saves checkpoints and reports progress.

    It subclasses `Checkpoint` so that Lightning runs it after the other callbacks.
    """

    def __init__(
        self, run: RunFolder, job: Job, report: Callback, must_stop: Callable[[], bool]
    ) -> None:
        self._config, self._job, self._folder = run.config, job, run.job_folder(job)
        self._label, self._report, self._must_stop = run.label(job), report, must_stop
        self._curve: list[dict[str, Any]] = []
        self._seconds = 0.0
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self.best: dict[str, Any] | None = None

    @property
    def state_key(self) -> str:
        """The key of this callback's state in stored checkpoints, which must not change."""
        return "_Keeper"

    def state_dict(self) -> dict[str, Any]:
        return {"seconds": self._seconds, "curve": self._curve}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._seconds, self._curve = state_dict["seconds"], state_dict["curve"]

    def on_train_start(self, trainer: Any, agent: Any) -> None:
        # Lightning's handler would end the run with status 0, and perhaps before it is saved.
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) != self._on_sigterm:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        self._started = self._saved = self._reported = time.monotonic()
        self._earlier_seconds, self._earlier_steps = self._seconds, agent.env_steps

    def on_train_batch_end(
        self, trainer: Any, agent: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.is_last_batch:  # The epoch's end does all this, after the other callbacks.
            return
        if time.monotonic() - self._reported > _STATUS_SECONDS:
            self._send_status(trainer, agent)
        self._save_or_stop(trainer)

    def on_train_epoch_end(self, trainer: Any, agent: Any) -> None:
        config, epoch = self._config, trainer.current_epoch + 1
        final = epoch >= trainer.max_epochs
        point = {"steps": agent.env_steps, "train_return": _train_return(trainer)}
        due = epoch % math.ceil(config.epochs / config.run.validations) == 0
        if final or (due and agent.env_steps > config.agent.learning_starts):
            point["validation_return"] = self._validate(trainer, agent, final)
        if not config.trades and (support := agent._policy.support) is not None:
            atoms = agent._policy.to_raw(support.atoms[0])
            point["atoms"] = np.quantile(atoms, _ATOM_RANKS, method="nearest").tolist()
        self._curve.append(point)
        self._send_status(trainer, agent)
        if final:
            self._save_last(trainer)
        else:
            self._save_or_stop(trainer)

    def _save_or_stop(self, trainer: Any) -> None:
        stopping = self._must_stop()
        if stopping or time.monotonic() - self._saved >= self._config.run.checkpoint_seconds:
            self._save_last(trainer)
        if stopping:
            raise Stopped

    def _validate(self, trainer: Any, agent: Any, final: bool) -> float | None:
        """Validate, and save best.ckpt unless an earlier checkpoint scored higher.

        A counterfactual agent keeps its final weights. Cross-validation has already shrunk its
        forecasts, and selecting by profit as well would only add noise.
        """
        score = agent.validate()
        if score is not None:
            trainer.logger.log_metrics({"val/return": score}, trainer.global_step)
        is_best = self.best is None or score is None or score >= self.best["validation_return"]
        if final if agent.settings.counterfactual else is_best:
            self.best = {"steps": agent.env_steps, "validation_return": score}
            trainer.save_checkpoint(
                self._folder / "best.ckpt",
                weights_only=True,
                storage_options={_BEST_KEY: self.best},
            )
        return score

    def _save_last(self, trainer: Any) -> None:
        self._seconds = self._earlier_seconds + time.monotonic() - self._started
        trainer.save_checkpoint(self._folder / "last.ckpt", weights_only=False)
        self._saved = time.monotonic()

    def _send_status(self, trainer: Any, agent: Any) -> None:
        self._reported = time.monotonic()
        speed = (agent.env_steps - self._earlier_steps) / max(self._reported - self._started, 1e-9)
        scores = (point.get("validation_return") for point in reversed(self._curve))
        latest = next((score for score in scores if score is not None), None)
        status = Status(
            label=self._label,
            fold=self._job.fold + 1,
            seed=self._job.seed,
            steps=agent.env_steps,
            total_steps=self._config.total_steps,
            steps_per_second=speed,
            train_return=_train_return(trainer),
            validation_return=latest,
        )
        self._report(status)


def _train_return(trainer: Any) -> float | None:
    value = trainer.callback_metrics.get("train/return")
    return None if value is None else float(value)
