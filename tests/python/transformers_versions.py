"""What the tests must say differently to transformers 4.57 and 5."""

import pytest
import torch
import transformers
from transformers import masking_utils

IS_VERSION_4 = transformers.__version__.startswith("4.")
EAGER_EXPERTS = {} if IS_VERSION_4 else {"experts_implementation": "eager"}

# For models and functions that 4.57 lacks, or does not let another attention serve.
from_version_5 = pytest.mark.transformers_5


def positions_for(queries):
    """Keywords that 4.57 does not derive by itself."""
    return {"cache_position": torch.arange(queries)} if IS_VERSION_4 else {}


def models_mask(kind, config, shape, padding=None, positions=None):
    """The mask that a model would build for `[batch, tokens]` without a cache."""
    create, embeds = getattr(masking_utils, f"create_{kind}_mask"), torch.zeros(*shape, 1)
    return create(config, embeds, padding, past_key_values=None, position_ids=positions, **positions_for(shape[1]))
