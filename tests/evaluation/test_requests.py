"""Packing, sharing and batching, against one plain forward pass for each request."""

import random

import numpy as np
import pytest
import torch

from gptoss_train.config.parallelism import MachineConfig
from gptoss_train.engine.forward import ModelWithLoss
from gptoss_train.engine.inference import Decoder
from gptoss_train.engine.machine import set_up_machine
from gptoss_train.evaluation.tasks.request_runner import answer_requests
from gptoss_train.evaluation.tasks.requests import GenerationRequest, LikelihoodRequest, PerplexityRequest
from gptoss_train.model.spec import ModelSpec
from tests.data.corpora import byte_tokenizer
from tests.support.models import YARN, noisy_model
from tests.support.runs import thorough


@torch.no_grad()
def plainly(model, request, seq_len):
    def log_probabilities(tokens):
        return model(torch.tensor(tokens)[None])[0].log_softmax(-1)

    if isinstance(request, GenerationRequest):
        tokens, text, tokenizer = request.prompt.tolist()[-(seq_len - request.max_tokens) :], [], byte_tokenizer()
        while len(text) < request.max_tokens and tokenizer.separator not in text:
            text.append(int(log_probabilities(tokens + text)[-1].argmax()))
        return tokenizer.decode(token for token in text if token != tokenizer.separator).split(request.until[0])[0]
    if isinstance(request, PerplexityRequest):
        cuts = range(1, len(request.tokens), seq_len)
        parts = (LikelihoodRequest(request.tokens[:cut], request.tokens[cut : cut + seq_len]) for cut in cuts)
        return sum(plainly(model, part, seq_len)[0] for part in parts)
    labels = torch.tensor(request.continuation).long()
    rows = log_probabilities([*request.context, *request.continuation][-seq_len - 1 : -1])[-len(labels) :]
    return float(rows[range(len(labels)), labels].double().sum()), bool((rows.argmax(-1) == labels).all())


def decoder_of(model, pass_tokens):
    machine, sizes = set_up_machine(MachineConfig(device="cpu")), []
    module = ModelWithLoss(model, machine)

    def forward(work, *arguments):
        sizes.append(len(work.tokens))
        return module(work, *arguments)

    return Decoder(forward, ModelSpec.from_config(model.config, YARN), machine, pass_tokens), sizes


def random_requests(seed):
    draw = random.Random(seed)
    model = noisy_model(YARN, seed, vocab_size=257, sliding_window=draw.choice([2, 7, 16]))
    seq_len, pass_tokens = draw.choice([24, 64]), draw.choice([3, 16, 50, 1000])

    def ids(*sizes):
        return np.array([draw.randrange(257) for _ in range(draw.choice(sizes))], np.int32)

    contexts = [ids(1, 2, 9, 23, 24, 25, 70) for _ in range(6)]
    requests = [LikelihoodRequest(draw.choice(contexts), ids(1, 1, 2, 5, 24)) for _ in range(24)]
    requests += [PerplexityRequest(ids(1, 2, 24, 25, 26, 49, 130)) for _ in range(4)]
    requests += [
        GenerationRequest(draw.choice(contexts), (draw.choice("aeiou"),), draw.choice([1, 4, 9])) for _ in range(7)
    ]
    with torch.no_grad():  # one that greedy decoding gives
        likeliest = model(torch.tensor(contexts[0][-9:])[None])[0, -1].argmax()[None].int().numpy()
    requests.append(LikelihoodRequest(contexts[0][-9:], likeliest))
    draw.shuffle(requests)
    decoder, sizes = decoder_of(model, pass_tokens)
    for request, got in zip(requests, answer_requests(requests, decoder, byte_tokenizer(), seq_len), strict=True):
        want = plainly(model, request, seq_len)
        assert got == (want if isinstance(want, str) else pytest.approx(want, rel=1e-5)), request
    assert max(sizes) <= pass_tokens


def shared_context():
    decoder, sizes = decoder_of(noisy_model(YARN, vocab_size=257), 4096)
    contexts = [np.arange(start, start + 100, dtype=np.int32) for start in range(10)]
    requests = [LikelihoodRequest(context, np.full(3, choice, np.int32)) for context in contexts for choice in range(4)]
    answer_requests(requests, decoder, byte_tokenizer(), 512)
    return sizes


def at_full_length():
    model, length = noisy_model(YARN, vocab_size=257, num_hidden_layers=2), 131_072
    tokens = np.random.default_rng(0).integers(257, size=length + 1).astype(np.int32)
    with torch.no_grad():
        rows = model(torch.tensor(tokens[:-1])[None])[0].log_softmax(-1)
    want = rows[range(length), tokens[1:]].double()
    requests = [
        PerplexityRequest(tokens),
        *(LikelihoodRequest(tokens[:-3], ending) for ending in (tokens[-3:], tokens[-3:-1])),
        GenerationRequest(tokens[:-2], ("no stop",), 1),
    ]
    whole, (three, _), (two, _), text = answer_requests(requests, decoder_of(model, 8192)[0], byte_tokenizer(), length)
    assert [whole, three, two] == pytest.approx(
        [part.sum().item() for part in (want, want[-3:], want[-3:-1])], rel=1e-5
    )
    assert text == byte_tokenizer().decode([rows[-2].argmax()])


@pytest.mark.parametrize("seed", [*range(8), *map(thorough, range(8, 60))])
def test_any_requests_in_passes_of_any_size_get_the_answers_that_each_gets_alone(ranks, seed):
    ranks(1, random_requests, seed=seed)


def test_a_context_that_choices_share_goes_through_the_model_once(ranks):
    assert ranks(1, shared_context) == [[10 * 100, 10 * 4 * 2]]


@pytest.mark.thorough
def test_requests_of_131072_tokens_get_the_answers_of_one_uncached_pass(ranks):
    ranks(1, at_full_length)
