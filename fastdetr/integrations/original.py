"""The original DETR repository and its forks, which often keep a name and change the formula."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastdetr.integrations.swapping import Left, mix_in, probing
from fastdetr.losses.criterion import SetCriterion
from fastdetr.losses.matcher import HungarianMatcher
from fastdetr.nn.attention import MultiheadAttention
from fastdetr.nn.stock import has_hooks
from fastdetr.runtime.backends import backend

_PREDICTIONS = {"pred_logits", "pred_boxes", "aux_outputs"}
_KNOWN_KEYS = _PREDICTIONS | {"labels", "boxes"}
_PROBE_QUERIES = 48


def replace_attention(module: nn.Module) -> str | None:
    if not isinstance(module, nn.MultiheadAttention):
        return None
    if type(module) is not nn.MultiheadAttention or not MultiheadAttention.is_plain(module):  # type: ignore[arg-type]
        raise Left("it is a subclass, or uses separate key sizes, no bias, or added keys")
    module.__class__ = MultiheadAttention
    return "fused attention"


class _Watched(dict):
    """Fails a probe that asks for a key we would ignore, such as optional masks or weights."""

    def _note(self, key: Any) -> Any:
        if key not in _KNOWN_KEYS:
            raise Left(f"it also looks at {key!r}")
        return key

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(self._note(key))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._note(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._note(key), default)


def _probe_inputs(logit_count: int, classes: int, device: torch.device) -> tuple[list[Tensor], list[Any], list[Any]]:
    """Crowded enough that any change to the cost changes the matching."""

    def boxes(*shape: int) -> Tensor:
        return (0.35 + 0.2 * torch.rand(*shape, 4)).to(device)

    logits, coords = (2 * torch.randn(2, 3, _PROBE_QUERIES, logit_count)).to(device), boxes(2, 3, _PROBE_QUERIES)
    leaves = [logits.requires_grad_(), coords.requires_grad_()]
    counts = 40, 0, 20 + (dist.get_rank() % 8 if dist.is_available() and dist.is_initialized() else 0)
    targets = [_Watched(labels=torch.randint(classes, (n,)).to(device), boxes=boxes(n)) for n in counts]
    return leaves, [{"pred_logits": a, "pred_boxes": b} for a, b in zip(*leaves, strict=True)], targets


class FusedMatcher:
    fused_class_cost: str

    def ours(self: Any) -> HungarianMatcher:
        """From the live weights, which users may change."""
        alpha = getattr(self, "focal_alpha", getattr(self, "alpha", 0.25))
        return HungarianMatcher(
            self.cost_class, self.cost_bbox, self.cost_giou, class_cost=self.fused_class_cost, alpha=alpha
        )

    def forward(self, outputs: Any, targets: Any, *more: Any, **options: Any) -> Any:
        if more or options:
            return super().forward(outputs, targets, *more, **options)  # type: ignore[misc]
        return self.ours()({name: outputs[name] for name in ("pred_logits", "pred_boxes")}, targets)


def replace_matcher(module: Any) -> str | None:
    if "Matcher" not in type(module).__name__ or not all(
        hasattr(module, f"cost_{term}") for term in ("class", "bbox", "giou")
    ):
        return None
    with probing(module) as probe, backend("auto"):
        _, layers, targets = _probe_inputs(7, 6, torch.device("cpu"))
        expected = [
            probe.train(mode)(_Watched(layer), targets) for mode, layer in zip((True, False), layers, strict=True)
        ]
        mix_in(probe, FusedMatcher)
        for probe.fused_class_cost in ("softmax", "focal"):
            if _same([probe(layer, targets) for layer in layers], expected):
                break
        else:
            raise AssertionError
    mix_in(module, FusedMatcher)
    module.fused_class_cost = probe.fused_class_cost
    return f"batched exact matcher with {module.fused_class_cost} cost"


def _same(actual: Any, expected: Any) -> bool:
    try:
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
    except (AssertionError, TypeError):
        return False
    return True


class FusedCriterion:
    fused: tuple[SetCriterion]  # in a tuple, to stay out of the state dict

    def forward(self: Any, outputs: Any, targets: Any, *more: Any, **options: Any) -> Any:
        (ours,) = self.fused
        unchanged = (
            list(self.losses) == ours.losses
            and self.num_classes == ours.num_classes
            and not any(map(callable, vars(self).values()))
        )
        hooked = has_hooks(self.matcher)
        plain_call = not more and not options and outputs.keys() <= _PREDICTIONS
        if not (unchanged and plain_call and isinstance(self.matcher, FusedMatcher) and not hooked):
            return super().forward(outputs, targets, *more, **options)  # type: ignore[misc]
        ours.matcher, ours.empty_weight = self.matcher.ours(), getattr(self, "empty_weight", ours.empty_weight)
        ours.kind = ours.kind._replace(alpha=getattr(self, "focal_alpha", ours.kind.alpha))
        return ours(outputs, targets)


def replace_criterion(module: Any) -> str | None:
    """Its matcher must have been replaced first."""
    if "Criterion" not in type(module).__name__ or not all(
        hasattr(module, name) for name in ("matcher", "losses", "num_classes")
    ):
        return None
    if not isinstance(module.matcher, FusedMatcher):
        raise Left("its matcher was left")
    if others := set(module.losses) - {"labels", "boxes", "cardinality"}:
        raise Left(f"its {', '.join(sorted(others))} loss stays its own, on our matcher's pairs")
    class_loss = "cross_entropy" if module.matcher.fused_class_cost == "softmax" else "focal"
    ours = SetCriterion(module.num_classes, HungarianMatcher(), {}, 0.1, list(module.losses), class_loss=class_loss)
    with probing(module, to_cpu=False) as probe, backend("auto"):
        device = next(probe.buffers(), torch.empty(0)).device
        leaves, (first, last), targets = _probe_inputs(
            module.num_classes + ours.kind.is_softmax, module.num_classes, device
        )

        def results() -> Iterator[Any]:
            for mode in (True, False):
                losses = probe.train(mode)(last | {"aux_outputs": [first]}, targets)
                total: Any = sum(value * (1 + place) for place, (_, value) in enumerate(sorted(losses.items())))
                yield losses, torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)

        expected = list(results())
        mix_in(probe, FusedCriterion)
        probe.fused = (ours,)
        assert _same(list(results()), expected)
    ours._last_targets = None
    mix_in(module, FusedCriterion)
    module.fused = (ours,)
    return "fused loss over all layers"
