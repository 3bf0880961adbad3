"""Scorers with known losses, which stand in for a model."""

import numpy as np

from gptoss_train.config.evaluation import EvalConfig, RetrievalGridConfig
from gptoss_train.data.sequence import IGNORE_INDEX
from gptoss_train.engine.inference import Scores

NO_RETRIEVAL = EvalConfig(tokens=10**6, retrieval=RetrievalGridConfig(tasks=[]))


def scorer(score_document):
    """From a function of one document's tokens and labels, which gives its losses and hits."""

    def score(rows):
        results = np.zeros((2, len(rows), len(rows[0].tokens)), np.float32)
        for number, row in enumerate(rows):
            start = 0
            for length in row.lengths:
                span, start = slice(start, start + length), start + length
                results[:, number, span] = score_document(row.tokens[span], row.labels[span])
            results[:, number, row.labels == IGNORE_INDEX] = 0
        return Scores(results[0], results[1] > 0)

    return score


# A token's loss is its position.
BY_POSITION = scorer(lambda tokens, labels: (np.arange(len(tokens)), np.zeros(len(tokens))))
