import dataclasses
from collections.abc import Callable
from typing import Any

from torch import nn

from fastdetr.models.detector import Detector
from fastdetr.training.config import TrainConfig
from fastdetr.training.recipes import for_evaluation, stages
from fastdetr.training.run import Run
from fastdetr.training.run_folder import RunFolder


class Trainer:
    """`model` is a fastdetr model to train in place; by default `config` says how to make one.

    `train_data` and `val_data` are Datasets to use instead of `config.data`. `transforms` replace
    the augmentation, and `backbone` the ResNet. docs/training.md describes all four.
    """

    def __init__(
        self,
        config: TrainConfig,
        model: Detector | None = None,
        train_data: Any = None,
        val_data: Any = None,
        *,
        transforms: Callable[..., Any] | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        config.check()
        if model is not None and not isinstance(model, Detector):
            raise TypeError(
                f"model must come from fastdetr, not be a {type(model).__name__}; pass your own network as backbone"
            )
        if model is not None:
            config = dataclasses.replace(config, model=model.config.architecture, masks=model.config.masks)  # type: ignore[arg-type]
        if transforms is not None and config.augmentation is None:
            config = dataclasses.replace(config, augmentation="none")
        self.config, self.model = config, model
        self._data, self._transforms, self._backbone = (train_data, val_data), transforms, backbone

    def fit(self) -> dict[str, Any]:
        """Trains, or continues to, and returns the last line of log.txt. `self.model` then has the last weights."""
        later = [] if self.config.eval else stages(self.config)
        only = for_evaluation(self.config) if self.config.eval and self.model is None else self.config
        for config in later or [only]:
            run = Run(config, None if later else self.model, self._data, self._transforms, self._backbone)
            result = run.evaluate_only() if config.eval else run.train()
            self.model = run.model
        if later and run.ranks.is_first and config.output_dir:
            RunFolder(self.config).adopt_best(config.output_dir)
        return result
