"""transformers' own network for a ModelConfig, as that library builds it."""

import copy
import importlib.util
from typing import TYPE_CHECKING

from torch import nn

from fastdetr.config import DETR_OPTIONS, ModelConfig
from fastdetr.models.families import FAMILIES
from fastdetr.models.families.record import Network

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel


def network_of(architecture: str) -> Network:
    """Returns the record of a family's network, or raises a ModuleNotFoundError that says how to get transformers."""
    network = FAMILIES[architecture].network
    assert network is not None
    if importlib.util.find_spec("transformers") is None:
        raise ModuleNotFoundError(f"a {architecture} model needs transformers: install fastdetr[transformers]")
    return network


def build_network(config: ModelConfig) -> "PreTrainedModel":
    """Returns the network with random weights, in training mode."""
    settings = _their_config(config)
    from transformers import AutoModelForObjectDetection

    network = AutoModelForObjectDetection.from_config(settings, trust_remote_code=False)
    if config.tied_weights is not None:
        _tie_only(network, config.tied_weights)
    return network.train()


def tied_weights(network: nn.Module) -> dict[str, str]:
    """Maps each further name of a parameter to its first."""
    first_name = {parameter: name for name, parameter in network.named_parameters()}
    every_name = network.named_parameters(remove_duplicate=False)
    return {name: first_name[parameter] for name, parameter in every_name if name != first_name[parameter]}


def num_queries_name(architecture: str, settings: "PreTrainedConfig") -> str:
    """Returns the attribute of transformers' config that holds the number of queries."""
    if getattr(settings, "two_stage", False):
        return "two_stage_num_proposals"
    return network_of(architecture).num_queries


def _their_config(config: ModelConfig) -> "PreTrainedConfig":
    record = network_of(config.architecture)
    from transformers import AutoConfig

    for name in DETR_OPTIONS:
        if getattr(config, name) != getattr(ModelConfig, name):
            raise ValueError(f"{name} cannot be set for a {config.architecture} model; its weights decide its shape")
    names = config.class_names or [f"LABEL_{index}" for index in range(config.num_classes)]
    stored = copy.deepcopy(config.transformers_config or {})
    stored["id2label"] = dict(enumerate(names))
    stored["label2id"] = {name: index for index, name in enumerate(names)}
    settings = AutoConfig.for_model(record.model_type, **stored)
    setattr(settings, num_queries_name(config.architecture, settings), config.num_queries)
    setattr(settings, record.dropout, float(config.dropout))
    if record.switches_aux_loss:
        settings.auxiliary_loss = config.aux_loss
    return settings


def _tie_only(network: nn.Module, tied: dict[str, str]) -> None:
    """transformers ties some heads when it builds a network, but leaves them apart if stored weights differ."""

    def replace(name: str, parameter: nn.Parameter) -> None:
        owner, _, attribute = name.rpartition(".")
        network.get_submodule(owner).register_parameter(attribute, parameter)

    for name in tied_weights(network):
        replace(name, copy.deepcopy(network.get_parameter(name)))
    for name, first in tied.items():
        replace(name, network.get_parameter(first))
