"""Decoding with the KV cache, against transformers and float64."""

import random
from dataclasses import replace

import pytest
import torch

from gptoss_train.config.model import ModelConfig
from gptoss_train.evaluation.generation import next_token_logits
from gptoss_train.model import kv_cache as cache_module
from gptoss_train.model.execution import ExecutionContext
from gptoss_train.model.kv_cache import KvCache
from tests.model.cached import cached_logits, random_tokens
from tests.support.models import PLAIN, SMALL, YARN, noisy_model, relative_error, transformers_reference

CPU, META = torch.device("cpu"), torch.device("meta")


@pytest.mark.parametrize("rope", [PLAIN, YARN])
def test_cached_logits_equal_those_of_transformers_far_past_the_window(rope):
    model, tokens = noisy_model(rope), random_tokens(700)
    got = cached_logits(model, tokens, [100, 27, 1, 1, 128, 300, 129, *[1] * 14])
    torch.testing.assert_close(got, transformers_reference(model)(tokens[None]).logits[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_any_chunks_and_any_window_give_the_uncached_logits(seed):
    draw = random.Random(seed)
    options = {"sink_range": [-0.5, 0.5], "unrotated_fraction": 0.25, "tie_word_embeddings": True} if seed % 2 else {}
    model = noisy_model(
        YARN,
        seed,
        sliding_window=draw.choice([1, 2, 7, 16, 500]),
        num_key_value_heads=draw.choice([1, 2, 4]),
        **options,
    )
    chunks = [draw.choice([1, 1, 2, 6, 7, 8, 40]) for _ in range(12)]
    tokens = random_tokens(sum(chunks), seed)
    assert relative_error(cached_logits(model, tokens, chunks), model(tokens[None])[0]) < 1e-5


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_texts_and_branches_that_share_a_pass_get_the_logits_that_each_gets_alone(seed):
    draw = random.Random(seed)
    model = noisy_model(YARN, seed, sliding_window=draw.choice([1, 2, 7, 16, 500]))
    cache, texts = KvCache(model.config, 200, CPU, torch.float32, texts=5), [[] for _ in range(5)]

    def check(pieces, positions):
        tokens = [token for own in pieces for piece in own for token in piece]
        padding = draw.choice([0, 3])
        padded = torch.tensor(tokens + [0] * padding), torch.cat([positions, positions[:1].repeat(padding)])
        got = model.head(model.hidden(*padded, ExecutionContext(cache))[0])[: len(tokens)]
        alone = [(text, piece) for text, own in zip(texts, pieces, strict=True) for piece in own if piece]
        want = torch.cat([model(torch.tensor([text + piece]))[0, len(text) :] for text, piece in alone])
        assert relative_error(got, want) < 1e-5

    def piece(*sizes):
        return [draw.randrange(SMALL.vocab_size) for _ in range(draw.choice(sizes))]

    for turn in range(4):
        new = [piece(0, 0, 1, 6, 7, 30) for _ in texts[1:]]
        new.insert(draw.randrange(len(texts)), piece(1, 9))
        check([[each] for each in new], cache.extend([len(each) for each in new]))
        texts = [text + each for text, each in zip(texts, new, strict=True)]
        branches = [[piece(1, 5, 20) for _ in range(draw.randrange(number == 0, 3))] for number in range(len(texts))]
        check(branches, cache.branch([[len(each) for each in own] for own in branches]))
        if turn == 1:
            cache.keep([0, 2, 3])
            texts = [texts[number] for number in (0, 2, 3)]


def test_a_device_without_a_flash_kernel_gets_the_same_logits():
    model, tokens = noisy_model(), random_tokens(200)
    cache = KvCache(model.config, 200, CPU, torch.float32, backend="reference")
    assert relative_error(next_token_logits(model, cache, tokens.tolist(), 60), model(tokens[None])[0, -1]) < 1e-5


def test_cached_attention_in_bf16_stays_within_rounding_of_float64():
    q, k, v = (
        torch.randn(300, heads, 16, generator=torch.Generator().manual_seed(at)) for at, heads in enumerate((4, 2, 2))
    )

    def attended(dtype, layer):
        cache, outs = KvCache(SMALL, 300, CPU, dtype), []
        for parts in zip(*(x.bfloat16().to(dtype).split(70) for x in (q, k, v)), strict=True):
            cache.extend([len(parts[0])])
            outs.append(cache(layer, *parts, torch.arange(4, dtype=dtype), SMALL.windows[layer], None))
        return torch.cat(outs)

    for layer in (0, 1):
        assert relative_error(attended(torch.bfloat16, layer), attended(torch.float64, layer)) < 2**-7


def test_the_cuda_kernel_takes_and_returns_the_shapes_that_the_cache_uses():
    q, k = (torch.empty(shape, device=META, dtype=torch.bfloat16) for shape in ((3, 2, 4, 5, 64), (3, 2, 1000, 64)))
    out, lse = cache_module._attend_flash(q, k[:, :, :300], k[:, :, :300])
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, (3, 2, 4, 5), torch.float32)


def test_windowed_layers_keep_128_rows_which_halves_the_cache_of_lite_502m():
    lite = ModelConfig(num_hidden_layers=12, num_attention_heads=8, num_key_value_heads=4, head_dim=96)
    alternating, all_full = (
        KvCache(config, 131_072, META, torch.bfloat16)
        for config in (lite, replace(lite, layer_types=["full_attention"] * 12))
    )
    assert alternating.nbytes == 1536 * 6 * (131_072 + 128)
    assert all_full.nbytes == 2.25 * 2**30


def test_a_full_cache_refuses_more_tokens_rather_than_wrap_around():
    cache = KvCache(SMALL, 10, CPU, torch.float32)
    cache.extend([10])
    with pytest.raises(ValueError, match="11 tokens do not fit"):
        cache.extend([1])
