"""The optimiser step: schedule, clipping, skipping and averaging, none of which waits for the device."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from fastdetr.models.detector import Detector

_MOST_WARMUP_STEPS, _WARMUP_SHARE, _FINAL_RATE = 500, 0.05, 0.02
_FIRST_FP16_SCALE, _STEPS_TO_DOUBLE_SCALE = 2.0**10, 2000


class Optimization:
    """`config` is a TrainConfig that its recipe has completed."""

    def __init__(self, model: Detector, config: Any, steps_per_epoch: int, dtype: torch.dtype) -> None:
        self.model, self.config, self.steps_per_epoch = model, config, steps_per_epoch
        self.total_steps = steps_per_epoch * config.epochs
        automatic = min(_MOST_WARMUP_STEPS, math.ceil(_WARMUP_SHARE * self.total_steps))
        self.warmup_steps = automatic if config.warmup_steps is None else config.warmup_steps

        # The first two groups are the original's, whose optimiser state is positional.
        groups: list[list[Tensor]] = [[], [], []]
        for name, parameter in model.named_parameters():
            is_class_head = name.rpartition(".")[0] in model.class_heads and config.lr_class_head != config.lr
            if parameter.requires_grad:
                groups[2 if is_class_head else 1 if "backbone" in name else 0].append(parameter)
        self.rates = [config.lr, config.lr_backbone, config.lr_class_head][: 3 if groups[2] else 2]
        self.parameters = [parameter for group in groups for parameter in group]
        settings = [{"params": group, "lr": rate} for group, rate in zip(groups, self.rates, strict=False)]
        self.optimizer: Any
        if config.optimizer == "adamw":
            self.optimizer = torch.optim.AdamW(settings, weight_decay=config.weight_decay, fused=True)
        else:
            self.optimizer = torch.optim.SGD(settings, momentum=0.9, weight_decay=config.weight_decay, fused=True)
            for tensor in self.parameters:  # or a skipped first step would leave it uninitialised
                self.optimizer.state[tensor]["momentum_buffer"] = torch.zeros_like(tensor)

        self.scales_loss = dtype == torch.float16
        self.loss_scale = self.parameters[0].new_full((), _FIRST_FP16_SCALE if self.scales_loss else 1)
        self.good_steps = self.loss_scale.new_zeros((), dtype=torch.int32)
        self.averaged = copy.deepcopy(model) if config.ema else None

    def rate_factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return (step + 1) / self.warmup_steps
        if self.config.lr_drop:
            return 0.1 ** (step // self.steps_per_epoch // self.config.lr_drop)
        done = (step - self.warmup_steps) / max(1, self.total_steps - self.warmup_steps)
        return _FINAL_RATE + (1 - _FINAL_RATE) * (1 + math.cos(math.pi * done)) / 2

    @torch.no_grad()
    def step(self, step: int) -> Tensor:
        """Returns 1 if the step was skipped. Ranks share their gradients, and so this flag."""
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.rate_factor(step)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True) / self.loss_scale
        skipped = (~norm.isfinite()).float()
        excess = (norm / self.config.clip_max_norm).clamp(min=1) if self.config.clip_max_norm > 0 else 1
        # The fused optimisers read these two, as they would from a GradScaler.
        self.optimizer.found_inf, self.optimizer.grad_scale = skipped, self.loss_scale * excess
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scales_loss:
            torch._amp_update_scale_(self.loss_scale, self.good_steps, skipped, 2.0, 0.5, _STEPS_TO_DOUBLE_SCALE)
        if self.averaged is not None:
            decay = min(self.config.ema, (1 + step) / (10 + step))
            torch._foreach_lerp_(list(self.averaged.parameters()), list(self.model.parameters()), 1 - decay)
            if self.model.config.backbone == "custom":  # its norms may keep statistics
                for ours, live in zip(self.averaged.buffers(), self.model.buffers(), strict=True):
                    ours.copy_(live)
        return skipped

    def state_dict(self, epoch: int) -> dict[str, Any]:
        """`optimizer` and `lr_scheduler` are as the original reads them."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "lr_scheduler": {
                "step_size": self.config.lr_drop or self.config.epochs,
                "gamma": 0.1,
                "last_epoch": epoch,
                "base_lrs": self.rates,
            },
            "loss_scale": (self.loss_scale, self.good_steps) if self.scales_loss else None,
            "averaged": self.averaged and self.averaged.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ours, theirs = self.optimizer.state_dict(), state["optimizer"]
        sizes = [[len(group["params"]) for group in side["param_groups"]] for side in (ours, theirs)]
        if sizes[0] != sizes[1] or ("betas" in ours["param_groups"][0]) != ("betas" in theirs["param_groups"][0]):
            raise ValueError(
                "the checkpoint's optimiser is of another kind, "
                f"or has groups of {sizes[1]} tensors for this run's {sizes[0]}"
            )
        keys = [key for group in theirs["param_groups"] for key in group["params"]]
        self.optimizer.load_state_dict(
            ours | {"state": {n: theirs["state"][key] for n, key in enumerate(keys) if key in theirs["state"]}}
        )
        if self.scales_loss and state.get("loss_scale"):
            self.loss_scale, self.good_steps = (tensor.to(self.loss_scale.device) for tensor in state["loss_scale"])
        if self.averaged is not None and state.get("averaged"):
            self.averaged.load_state_dict(state["averaged"])
