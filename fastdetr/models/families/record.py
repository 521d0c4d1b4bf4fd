"""What a family of models declares about itself, so that no other code has to test a model's name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fastdetr.config import Fields


class Scores(NamedTuple):
    """How a family's class logits are read."""

    activation: Literal["softmax", "sigmoid"]
    background: Literal["first", "last"] | None = None  # where the class heads have a row for "no object"

    def num_logits(self, num_classes: int) -> int:
        """Returns how many logits a prediction has."""
        return num_classes + int(self.background is not None)

    @property
    def objects(self) -> slice:
        """The logits that stand for objects."""
        if self.background is None:
            return slice(None)
        return slice(1, None) if self.background == "first" else slice(None, -1)


class ParameterGroup(NamedTuple):
    """Parameters that the optimiser treats alike. Their rate is the setting named by `rate`, times `factor`."""

    pattern: str  # a regular expression that is searched for in a parameter's name
    rate: Literal["lr", "lr_backbone"] = "lr"
    factor: float = 1
    has_weight_decay: bool = True


@dataclass(frozen=True)
class Recipe:
    """How a model is trained unless the user says otherwise."""

    settings: Fields  # of TrainConfig; it must have all that ResolvedConfig requires, but for the rates that follow
    weights: str | None = None  # to fine-tune from, if they fit the model's shape
    # Rates that are not given follow `lr` by these factors.
    backbone_factor: float = 0.1
    class_head_factor: float = 1
    short_run: Fields = field(default_factory=dict)  # other settings for a run that ends before regularising pays
    logs_validation_losses: bool = False

    def following_rates(self, lr: float) -> dict[str, float]:
        """Returns the rates that follow from `lr`."""
        rates = {"lr_backbone": lr * self.backbone_factor, "lr_class_head": lr * self.class_head_factor}
        return {name: rate for name, rate in rates.items() if name not in self.settings}


class Stage(NamedTuple):
    """One of several runs that train a model in turn. Its epochs and rate are the given ones, scaled."""

    folder: str
    family: str
    settings: Fields
    epochs_factor: float = 1
    lr_divisor: float = 1


class Network(NamedTuple):
    """Which of transformers' networks a family runs, and what transformers calls its parts."""

    model_type: str
    processor: str  # its class's name, without "ImageProcessor"
    backbone: str  # the module's path
    box_heads: str  # a regular expression for the layers that stay in fp32, beside the class heads
    num_queries: str = "num_queries"  # in its config, like the next
    dropout: str = "dropout"
    takes_mask: bool = True
    switches_aux_loss: bool = True  # False where `auxiliary_loss` must stay as it was stored


@dataclass(frozen=True, kw_only=True)
class Family:
    """One kind of detector. Code is named as "module:attribute", and is imported only when it is used."""

    name: str  # as `ModelConfig.architecture` and `--model` spell it
    model_class: str  # a Detector, which takes a ModelConfig
    mask_model_class: str | None = None  # the same with a mask head, if there is one
    takes_own_backbone: bool = False  # whether `model_class` takes a user's module as its second argument
    model_settings: Fields = field(default_factory=dict)  # where a new model differs from ModelConfig's defaults
    network: Network | None = None  # if transformers supplies it

    key: Literal["boxes", "lines"] = "boxes"  # the shapes that it finds
    scores: Scores
    # Regular expressions that are searched for in the names of modules.
    class_heads: str  # those with rows for each class, which are replaced when the classes change
    query_embeddings: str | None = None  # those with a row for each query

    recipe: Recipe
    paper_recipe: Recipe | None = None  # for `coco_path`, which trains from an ImageNet backbone
    # A parameter goes to the first group that fits it, and otherwise trains at `lr`.
    parameter_groups: tuple[ParameterGroup, ...] = (ParameterGroup("backbone", "lr_backbone"),)

    starts_from: tuple[str, ...] = ()  # other families whose weights it can take; see `Detector.key_in`
    readers: tuple[str, ...] = ()  # modules for other people's weight files; see `fastdetr.weights.source.Reader`
    writers: Mapping[str, str] = field(default_factory=dict)  # by `export --format`: functions of (model, path)
