"""A run's settings, completed from the recipe of its model's family."""

from fastdetr.models.families import families_of
from fastdetr.models.families.record import Family, Recipe
from fastdetr.training.config import ResolvedConfig, TrainConfig

# A run this short ends before regularising pays.
_SHORT_RUN_EPOCHS = 10


def family_for(config: TrainConfig) -> Family:
    """Returns the family that the config trains, or trains first."""
    return families_of(config.model)[0]


def recipe_for(config: TrainConfig) -> Recipe:
    """Returns the recipe of the config's model. With `coco_path`, it is that of the model's paper."""
    family = family_for(config)
    if config.coco_path and family.paper_recipe is not None:
        return family.paper_recipe
    return family.recipe


def completed(config: TrainConfig) -> ResolvedConfig:
    """Returns the config with the recipe's value for each setting that was not given."""
    recipe = recipe_for(config)
    given = config.given()
    lr = recipe.settings["lr"] if config.lr is None else config.lr
    defaults = {**recipe.settings, **recipe.following_rates(lr)}
    if given.get("epochs", defaults["epochs"]) <= _SHORT_RUN_EPOCHS:
        defaults |= recipe.short_run
    return ResolvedConfig(**defaults | given)
