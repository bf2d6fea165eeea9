"""The encodings of recent prompts."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from .family import Family
from .request import Request
from .weights import WeightStore


class PromptCache:
    def __init__(self, family: Family, weights: WeightStore) -> None:
        self._family = family
        self._weights = weights
        self._encodings: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()

    def encode(self, prompts: Sequence[str], request: Request) -> dict[str, Any]:
        """Their encodings, on the CPU. Prompts are tokenised every time, so that their notes are given every time."""
        adapted = self._weights.setup.loras.text_digest  # The setup is that of the request whose turn it is.
        distinct = list(dict.fromkeys(prompts))
        tokenized = zip(distinct, self._family.tokenize_all(distinct, request), strict=True)
        keys = {prompt: (tokens, adapted) for prompt, tokens in tokenized}
        cache = self._encodings
        if new := [key for key in dict.fromkeys(keys.values()) if key not in cache]:
            made = self._family.encode(self._weights, [tokens for tokens, _ in new])
            cache.update(zip(new, [tree_map_only(Tensor, Tensor.cpu, encoding) for encoding in made], strict=True))
        for key in keys.values():
            cache.move_to_end(key)
        found = {prompt: cache[key] for prompt, key in keys.items()}
        while len(cache) > self._family.remembered_prompts:
            cache.popitem(last=False)
        return found
