"""Prefix reuse for `generate` in Hugging Face transformers.

cache = cache_for(model, device_memory="1GiB", host_memory="8GiB")
output = generate(model, cache, **tokenizer(text, return_tensors="pt"), max_new_tokens=64)
"""

from hiradix._base.errors import missing_extra

try:
    import transformers  # noqa: F401
except ImportError as error:
    raise missing_extra(error, "transformers") from error

from hiradix.integrations.transformers._config import layout_from_config
from hiradix.integrations.transformers._generation import generate
from hiradix.integrations.transformers._watch import cache_for

__all__ = ["cache_for", "generate", "layout_from_config"]
