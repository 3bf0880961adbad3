from collections import Counter

import pytest
import tokenizers
import torch

from gptoss_train.data.tokenizer.core import Tokenizer
from gptoss_train.errors import UserError
from gptoss_train.evaluation.generation import generate, sample_token, stream_text
from tests.data.corpora import byte_tokenizer
from tests.support.models import YARN, noisy_model, transformers_reference


def frequencies(probabilities, temperature, top_p, draws=3000):
    generator, logits = torch.Generator().manual_seed(0), torch.tensor(probabilities).log()
    counts = Counter(sample_token(logits, temperature, top_p, generator) for _ in range(draws))
    return [counts[token] / draws for token in range(len(probabilities))]


def test_greedy_text_after_a_long_prompt_is_that_of_transformers():
    model = noisy_model(YARN)
    prompt = torch.randint(97, (1, 600), generator=torch.Generator().manual_seed(0))
    want = transformers_reference(model).generate(prompt, max_new_tokens=20, do_sample=False)[0, 600:].tolist()
    assert len(set(want)) > 5
    assert list(generate(model, prompt[0].tolist(), 20, temperature=0)) == want


@pytest.mark.parametrize(
    ("temperature", "top_p", "want"),
    [
        (1, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, 1, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (1, 0.5, [0, 4 / 7, 0, 3 / 7]),
        (1, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (0.5, 0.75, [0, 16 / 25, 0, 9 / 25]),
        (1, 1e-9, [0, 1, 0, 0]),
        (1e-320, 1, [0, 1, 0, 0]),
    ],
)
def test_samples_follow_the_tempered_and_truncated_distribution(temperature, top_p, want):
    got = frequencies([0.1, 0.4, 0.2, 0.3], temperature, top_p)
    assert got == pytest.approx(want, abs=0.03)
    assert [share == 0 for share in got] == [share == 0 for share in want]


def test_the_seed_alone_decides_the_sample():
    model, state = noisy_model(), torch.get_rng_state()
    first, again, other = (list(generate(model, [1, 2], 20, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_tokens_stay_within_the_tokenizer_and_end_before_the_first_stop():
    model = noisy_model()
    tokens = list(generate(model, [1], 40, temperature=5, vocab_limit=9))
    assert len(tokens) == 40 and max(tokens) < 9
    stopped = generate(model, [1], 40, temperature=5, vocab_limit=9, stops=[9, tokens[10]])
    assert list(stopped) == tokens[: tokens.index(tokens[10])]


def test_each_token_is_handed_over_before_the_next_is_computed():
    model, passes = noisy_model(), []
    model.embedding.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    tokens = generate(model, [1] * 1100, 50)
    next(tokens), next(tokens)
    assert passes == [512, 512, 76, 1]
    assert torch.is_grad_enabled()


def test_an_empty_prompt_is_refused():
    with pytest.raises(UserError, match="no tokens"):
        list(generate(noisy_model(), [], 5))


def test_streamed_text_holds_back_half_a_character_and_loses_nothing():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("é北a🙂")
    assert list(stream_text(tokenizer, tokenizer.encode("北京"), tokens)) == ["é", "北", "a", "🙂"]
    assert list(stream_text(tokenizer, [5], tokens[:-1])) == ["é", "北", "a", "\N{REPLACEMENT CHARACTER}"]


def test_streamed_text_keeps_the_spaces_of_a_tokenizer_that_drops_a_leading_one():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "▁one": 1, "▁two": 2}, "</s>"))
    backend.decoder = tokenizers.decoders.Metaspace()
    assert list(stream_text(Tokenizer(backend, "</s>"), [1], [2, 1])) == [" two", " one"]
