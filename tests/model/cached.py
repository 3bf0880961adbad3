"""Running the model through its key-value cache."""

import torch

from gptoss_train.model.execution import ExecutionContext
from gptoss_train.model.kv_cache import KvCache
from tests.support.models import SMALL


def random_tokens(count, seed=0):
    return torch.randint(SMALL.vocab_size, (count,), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def cached_logits(model, tokens, chunks):
    weight = model.norm.weight
    cache = KvCache(model.config, len(tokens), weight.device, weight.dtype)
    for tensor in (*cache.keys, *cache.values):
        tensor.fill_(torch.nan)  # a row that is read before it is written spoils everything
    parts = [model.hidden(part, cache.extend([len(part)]), ExecutionContext(cache))[0] for part in tokens.split(chunks)]
    return model.head(torch.cat(parts))
