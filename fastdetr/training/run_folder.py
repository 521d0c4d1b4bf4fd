"""The owner of a run's output folder. It holds the lock, knows which files are the run's, and writes its models."""

import filecmp
import itertools
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from fastdetr.config import ClassId
from fastdetr.data.record import SplitRecord
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.models.families import STAGED
from fastdetr.runtime.files import JsonObject, partial_path, read_json, replacing, write_json, writing
from fastdetr.runtime.log import logger
from fastdetr.training import stored_settings
from fastdetr.training.checkpoint import CHECKPOINT, find_checkpoint
from fastdetr.training.config import TrainConfig
from fastdetr.training.stored_settings import SETTINGS_FILE

RECORD_FILE = "split.json"
_LOCK_FILE = ".lock"
# What a run writes before its first checkpoint, and what from then on.
_FIRST_FILES = (SETTINGS_FILE, RECORD_FILE, "steps.jsonl")
_RESULTS = ("last", "best", "log.txt", "curves.png", "samples.jpg", CHECKPOINT)
_OF_THE_ORIGINAL = ("log.txt", CHECKPOINT)
_ADVICE = "choose another output_dir, or pass it as resume to continue that run"


class RunFolder:
    """One run's folder. Only the first rank may call the methods that write."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / "best"
        self.last = path / "last"
        self.checkpoint = self.last / CHECKPOINT
        self.log = path / "log.txt"
        self.steps = path / "steps.jsonl"
        self.curves = path / "curves.png"
        self.samples = path / "samples.jpg"
        self.tensorboard = path / "tensorboard"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock if this process dies."""
        is_new = not self.path.exists()
        lock = filelock.FileLock(self.path / _LOCK_FILE)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                is_taken = True
            else:
                is_taken = False
        if is_taken:
            raise FileExistsError(
                f"another run is writing to {self.path} now; wait for it, or choose another output_dir"
            )
        try:
            yield
        finally:
            with suppress(OSError):
                (self.path / _LOCK_FILE).unlink()
            lock.release()
            if is_new:
                with suppress(OSError):
                    self.path.rmdir()  # only if the run has written nothing

    def checkpoint_to_continue(self, config: TrainConfig) -> Path | None:
        """Returns the checkpoint or model that the run goes on from, or None for a new run.

        It raises FileExistsError rather than let the run overwrite another's files, or the user's.
        """
        self._refuse_stages()
        asked = find_checkpoint(config.resume) if config.resume else None
        is_inside = asked is not None and asked.resolve().is_relative_to(self.path.resolve())
        if asked is not None and is_inside and asked.is_dir():
            raise FileExistsError(
                f"{config.resume} has no checkpoint to go on from; resume a run's folder that has last/, "
                "or start from a model with weights and another output_dir"
            )
        if self.checkpoint.exists():
            if asked is None or not asked.samefile(self.checkpoint):
                self._require_same_command(config)
            return self.checkpoint
        if is_inside:  # the original's own folder, or ours with a checkpoint that the user has kept
            self._require_free(but=_RESULTS if self.settings() else _OF_THE_ORIGINAL)
        else:
            self._require_free()
        return asked

    def require_free_for_stages(self, first_stage: "RunFolder") -> None:
        """Raises FileExistsError unless this folder is free, or its `best` came from these stages."""
        self._require_free(but=("best",) if first_stage.checkpoint.exists() else ())

    def settings(self) -> JsonObject | None:
        """Returns the settings of the run that is here, if any."""
        return stored_settings.of_run(self.path) if (self.path / SETTINGS_FILE).exists() else None

    def write_settings(self, config: TrainConfig, record: SplitRecord) -> JsonObject:
        """Writes run.json and split.json where they have changed, and returns the former's contents."""
        settings = stored_settings.as_stored(config)
        if self.checkpoint.exists() and (earlier := self.settings()):
            settings["resume"] = earlier["resume"]  # what the run first started from, so that its command still works
        _update_json(self.path / SETTINGS_FILE, settings)
        for folder in (self.path, self.best):
            if folder.exists():
                _update_json(folder / RECORD_FILE, record.as_json())
        return settings

    def save(
        self, name: str, model: Detector, record: SplitRecord, checkpoint: Mapping[str, object] | None = None
    ) -> None:
        """Saves `best` or `last`. Each file is replaced whole and stands by itself."""
        with _complete_on_arrival(self.path / name) as folder:
            if checkpoint is not None:
                storage.write_checkpoint(folder / CHECKPOINT, checkpoint)
            write_json(folder / RECORD_FILE, record.as_json())
            model.save_pretrained(folder)

    def link_checkpoint(self) -> None:
        """Makes the checkpoint appear where the original keeps it."""
        link = self.path / CHECKPOINT
        if not link.exists():
            with writing(link):
                link.unlink(missing_ok=True)  # a link to a `last` that is gone
                link.symlink_to(self.checkpoint.relative_to(self.path))

    def renumber_best(self, class_ids: list[ClassId] | None) -> None:
        """Gives the best model the ids that the data's classes have now."""
        if self.best.exists():
            _update_json(self.best / storage.CONFIG, read_json(self.best / storage.CONFIG) | {"class_ids": class_ids})

    def adopt_best(self, stage: "RunFolder") -> None:
        """Makes `best` a copy of that of a stage."""
        for name in _FIRST_FILES:  # of a run that failed here before its first checkpoint
            (self.path / name).unlink(missing_ok=True)
        with _complete_on_arrival(self.best) as folder:
            for source in sorted(stage.best.glob("[!.]*")):
                copy = folder / source.name
                if not (copy.exists() and filecmp.cmp(source, copy, shallow=False)):
                    with replacing(copy) as temporary:
                        shutil.copyfile(source, temporary)

    def set_aside(self) -> None:
        """Renames the folder, if it holds a run's results, so that a new run can take its place."""
        if self.settings() and self._existing(_RESULTS):
            names = (self.path.with_name(f"{self.path.name}.old{number}") for number in itertools.count(1))
            free = next(path for path in names if not path.exists())
            logger.warning(f"{self.path} started from an earlier model, so it is moved to {free} and trained again")
            self.path.rename(free)

    def _existing(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _refuse_stages(self) -> None:
        for model, stages in STAGED.items():
            if RunFolder(self.path / stages[0].folder).checkpoint.exists():
                raise FileExistsError(f"{self.path} holds another run, of {model}; {_ADVICE}")

    def _require_free(self, but: tuple[str, ...] = ()) -> None:
        """A run that failed before its first checkpoint has left nothing to keep."""
        holds_a_run = self.settings() is not None
        names = _RESULTS if holds_a_run else (*_RESULTS, *_FIRST_FILES)
        in_the_way = ", ".join(name for name in self._existing(names) if name not in but)
        if not in_the_way:
            return
        if self.checkpoint.exists():
            raise FileExistsError(f"{self.path} holds another run; {_ADVICE}")
        if holds_a_run:
            raise FileExistsError(
                f"{self.path} holds a run with no last/ to go on from, and a new one would overwrite its "
                f"{in_the_way}; choose another output_dir"
            )
        raise FileExistsError(f"{self.path} already has {in_the_way}, which a run would overwrite; {_ADVICE}")

    def _require_same_command(self, config: TrainConfig) -> None:
        stored = self.settings()
        if stored is None:
            raise FileExistsError(f"{self.path} holds another run; {_ADVICE}")
        if config.resume and not stored_settings.is_same_setting(stored["resume"], config.resume):
            raise FileExistsError(
                f"going on from {config.resume} would overwrite the run in {self.path}; {_ADVICE} from its last/"
            )
        for name, (old, new) in stored_settings.differences(stored, config).items():
            raise FileExistsError(f"{self.path} holds another run, with {name} {old} and not {new}; {_ADVICE}")


@contextmanager
def _complete_on_arrival(final: Path) -> Iterator[Path]:
    """Yields the folder to write to. A new one gets its name only once all its files are there."""
    if final.exists():
        yield final
        return
    yield partial_path(final)
    with writing(final):
        partial_path(final).rename(final)


def _update_json(path: Path, contents: JsonObject) -> None:
    if not path.exists() or read_json(path) != contents:
        write_json(path, contents)
