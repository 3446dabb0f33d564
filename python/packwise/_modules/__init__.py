"""Modules whose weights stay packed."""

import packwise._integrations.hf  # noqa: F401 (it refuses another version of transformers, before any import fails)
from packwise import _integrations
from packwise._modules.base import PackedModule
from packwise._modules.embedding import PackedEmbedding
from packwise._modules.experts import PackedExperts, PackedUngatedExperts
from packwise._modules.linear import PackedConv1D, PackedLinear, PackedProjection

__all__ = [
    "PackedConv1D",
    "PackedEmbedding",
    "PackedExperts",
    "PackedLinear",
    "PackedModule",
    "PackedProjection",
    "PackedUngatedExperts",
]

# Every way of getting a packed model imports this package, also unpickling one.
_integrations.patch_libraries()
