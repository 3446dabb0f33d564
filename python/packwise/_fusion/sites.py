"""Finds the modules of a model that compute one part of its graph."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from packwise import _native


@dataclass
class Site:
    """A module that can be fused, for as long as it has the structure and settings of `reference`."""

    native: Any
    # The same module, newly built from the model's config on the meta device. The description was made from that config
    # too, so it says what this module computes.
    reference: nn.Module


def _native_sites(base_model: Any) -> list[Any] | None:
    # A class from elsewhere may take the config of a known family and compute something else.
    if not type(base_model).__module__.startswith("transformers.models."):
        return None
    return _native.fusion_sites(base_model.config.to_json_string(use_diff=False))


def describes(base_model: Any) -> bool:
    """Whether packwise has a description of this model's layers."""
    return _native_sites(base_model) is not None


def find_sites(base_model: Any) -> list[tuple[nn.Module, Site]]:
    """Each site that the model still has, with its module."""
    native_sites = _native_sites(base_model)
    if not native_sites:
        return []
    with torch.device("meta"):
        references = dict(type(base_model)(copy.deepcopy(base_model.config)).named_modules())
    modules = dict(base_model.named_modules())
    found = [site for site in native_sites if site.path in modules and site.path in references]
    return [(modules[site.path], Site(site, references[site.path])) for site in found]
