"""The optimiser step: schedule, clipping, skipping and averaging, none of which waits for the device."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.models.detector import Detector
from fastdetr.training.config import ResolvedConfig
from fastdetr.training.parameter_groups import Group, parameter_groups

_MOST_WARMUP_STEPS = 500
_WARMUP_SHARE = 0.05
_FINAL_RATE = 0.02
_FIRST_FP16_SCALE = 2.0**10
_STEPS_TO_DOUBLE_SCALE = 2000


class Optimization:
    """Turns a model's gradients into new weights. With `config.ema`, `averaged` is a moving average of the model."""

    def __init__(self, model: Detector, config: ResolvedConfig, steps_per_epoch: int, dtype: torch.dtype) -> None:
        self.model = model
        self.config = config
        self.steps_per_epoch = steps_per_epoch
        self.total_steps = steps_per_epoch * config.epochs
        self.warmup_steps = min(_MOST_WARMUP_STEPS, math.ceil(_WARMUP_SHARE * self.total_steps))
        if config.warmup_steps is not None:
            self.warmup_steps = config.warmup_steps

        groups = parameter_groups(model, config, class_heads_apart=config.lr_class_head != config.lr)
        self.rates = [group.rate for group in groups]
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.optimizer = _fused_optimizer(groups, config.optimizer)

        self.scales_loss = dtype == torch.float16
        self.loss_scale = self.parameters[0].new_full((), _FIRST_FP16_SCALE if self.scales_loss else 1)
        self.good_steps = self.loss_scale.new_zeros((), dtype=torch.int32)
        self.averaged = copy.deepcopy(model) if config.ema else None
        self._statistics = _NormStatistics(model)

    def rate_factor(self, step: int) -> float:
        """Returns what the rates are multiplied by at a step, counted from 0."""
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.config.lr_drop:
            epoch = step // self.steps_per_epoch
            return 0.1 ** (epoch // self.config.lr_drop)
        done = (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        return _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * done)) / 2

    @torch.no_grad()
    def step(self, step: int) -> Tensor:
        """Updates the weights and clears the gradients. It returns 1 if the step was skipped, and otherwise 0.

        A step is skipped if a gradient is not finite. Ranks share their gradients, and so this result.
        """
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.rate_factor(step)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True) / self.loss_scale
        is_bad = ~norm.isfinite()
        skipped = is_bad.float()
        divisor = self.loss_scale
        if self.config.clip_max_norm > 0:
            divisor = divisor * (norm / self.config.clip_max_norm).clamp(min=1)
        # The fused optimisers read these two, as they would from a GradScaler.
        vars(self.optimizer).update(found_inf=skipped, grad_scale=divisor)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._statistics.keep_or_undo(undo=is_bad)
        if self.scales_loss:
            self._update_loss_scale(is_bad)
        if self.averaged is not None:
            # The decay starts low, or the average would hold the untrained weights for long.
            _move_average(self.averaged, self.model, decay=min(self.config.ema, (1 + step) / (10 + step)))
        return skipped

    def state_dict(self, epoch: int) -> dict[str, object]:
        """Returns its part of a checkpoint. `optimizer` and `lr_scheduler` are as the original reads them."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "lr_scheduler": {
                "step_size": self.config.lr_drop or self.config.epochs,
                "gamma": 0.1,
                "last_epoch": epoch,
                "base_lrs": self.rates,
            },
            "loss_scale": (self.loss_scale, self.good_steps) if self.scales_loss else None,
            "averaged": None if self.averaged is None else self.averaged.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the state in a checkpoint of ours or of the original. The rates stay those of the config."""
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": self._moments(state["optimizer"])})
        if self.scales_loss and state.get("loss_scale"):
            self.loss_scale, self.good_steps = (tensor.to(self.loss_scale.device) for tensor in state["loss_scale"])
        if self.averaged is not None and state.get("averaged"):
            self.averaged.load_state_dict(state["averaged"])

    def _moments(self, stored: Mapping[str, Any]) -> dict[int, dict[str, Tensor]]:
        """The stored state by our parameters' positions. A new rate can have moved the class head between groups."""
        stored_groups = [group["params"] for group in stored["param_groups"]]
        were_apart = len(stored_groups) > len(parameter_groups(self.model, self.config, class_heads_apart=False))
        groups = [group.parameters for group in parameter_groups(self.model, self.config, were_apart)]
        stored_sizes = [len(group) for group in stored_groups]
        sizes = [len(group) for group in groups]
        if sizes != stored_sizes or ("betas" in stored["param_groups"][0]) != (self.config.optimizer == "adamw"):
            raise ValueError(
                "the checkpoint's optimiser is of another kind, "
                f"or has groups of {stored_sizes} tensors for this run's {sizes}"
            )
        position_of = {parameter: position for position, parameter in enumerate(self.parameters)}
        moments = {}
        for group, keys in zip(groups, stored_groups, strict=True):
            for parameter, key in zip(group, keys, strict=True):
                if key not in stored["state"]:
                    continue
                shapes = {value.shape for value in stored["state"][key].values() if isinstance(value, Tensor)}
                if shapes - {parameter.shape, torch.Size()}:
                    raise ValueError("a resumed model cannot change its shape; start a new run from its weights")
                moments[position_of[parameter]] = stored["state"][key]
        return moments

    def _update_loss_scale(self, overflowed: Tensor) -> None:
        """As a GradScaler does: half after an overflow, and double after a long stretch without one."""
        self.good_steps = torch.where(overflowed, 0, self.good_steps + 1)
        grows = self.good_steps >= _STEPS_TO_DOUBLE_SCALE
        self.good_steps.masked_fill_(grows, 0)
        self.loss_scale.mul_(torch.where(overflowed, 0.5, 1.0 + grows))


def running_statistics(model: nn.Module) -> list[Tensor]:
    """Returns the means and variances of a model's BatchNorms that are not frozen."""
    norms = [module for module in model.modules() if getattr(module, "track_running_stats", False)]
    return [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]


class _NormStatistics:
    """The running statistics of BatchNorms that are not frozen. A skipped step's forward pass has changed them too."""

    def __init__(self, model: nn.Module) -> None:
        self.live = running_statistics(model)
        self.last_good = torch.cat(self.live) if self.live else torch.empty(0)

    def keep_or_undo(self, undo: Tensor) -> None:
        if self.live:
            self.last_good = torch.where(undo, self.last_good, torch.cat(self.live))
            torch._foreach_copy_(self.live, self.last_good.split([len(buffer) for buffer in self.live]))


def _fused_optimizer(groups: list[Group], kind: str) -> torch.optim.Optimizer:
    settings = [{"params": group.parameters, "lr": group.rate, "weight_decay": group.weight_decay} for group in groups]
    if kind == "adamw":
        return torch.optim.AdamW(settings, fused=True)
    optimizer = torch.optim.SGD(settings, momentum=0.9, fused=True)
    for group in groups:
        for parameter in group.parameters:  # or a skipped first step would leave it uninitialised
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _move_average(averaged: nn.Module, model: nn.Module, decay: float) -> None:
    """Buffers are averaged too, so that a norm's statistics suit the averaged weights. Counters are copied."""
    pairs = list(
        zip([*averaged.parameters(), *averaged.buffers()], [*model.parameters(), *model.buffers()], strict=True)
    )
    weights = [(average, live) for average, live in pairs if live.is_floating_point()]
    counters = [(average, live) for average, live in pairs if not live.is_floating_point()]
    torch._foreach_lerp_([average for average, _ in weights], [live for _, live in weights], 1 - decay)
    if counters:
        torch._foreach_copy_([average for average, _ in counters], [live for _, live in counters])
