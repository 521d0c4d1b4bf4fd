"""The table of model families. It imports no torch, since the commands' help lists the families."""

from fastdetr.models.families import baselines, detr, from_transformers, letr
from fastdetr.models.families.record import Family, Stage

FAMILIES: dict[str, Family] = {
    family.name: family for family in (detr.DETR, *from_transformers.FAMILIES, *letr.FAMILIES, *baselines.FAMILIES)
}
# Names for `--model` that train several families in turn.
STAGED: dict[str, tuple[Stage, ...]] = {"letr": letr.STAGES}


def model_names() -> list[str]:
    """Returns all that `--model` takes."""
    return [*FAMILIES, *STAGED]


def families_of(model: str) -> list[Family]:
    """Returns the families that `--model` trains, in order. There is just one, unless the model has stages."""
    if model in STAGED:
        return [FAMILIES[stage.family] for stage in STAGED[model]]
    return [FAMILIES[model]]
