"""Next-character prediction with a small transformer."""

import mlx.core as mx
import numpy as np

from optdsl.experiments.mlx_nn import Module, nn
from optdsl.experiments.problems.classification import Batch, ClassificationTask, Model
from optdsl.experiments.problems.corpus import Corpus

_MODEL_WIDTH, _HEAD_COUNT, _LAYER_COUNT = 48, 4, 2
_CONTEXT_LENGTH, _BATCH_SIZE = 32, 8
_MAX_HELD_OUT_WINDOWS = 128
_SAMPLE_LENGTH, _TEMPERATURE = 240, 0.7


class TextTask(ClassificationTask):
    architecture = "transformer"

    def __init__(self, corpus: Corpus) -> None:
        self.title = f"A transformer on {corpus.description}"
        self.description = f"{corpus.description}; the last tenth is held out"
        self._alphabet = corpus.alphabet
        split_index = len(corpus.tokens) * 9 // 10
        self._training_tokens, self._held_out_tokens = np.split(corpus.tokens, [split_index])
        self._context_length = min(_CONTEXT_LENGTH, len(self._training_tokens) // 2)

    def build_model(self, seed: int) -> Model:
        return _Transformer(len(self._alphabet), self._context_length)

    def sample_batch(self, rng: np.random.Generator) -> Batch:
        offsets = rng.integers(len(self._training_tokens) - self._context_length, size=_BATCH_SIZE)
        return _slice_windows(self._training_tokens, offsets, self._context_length)

    def get_held_out_batch(self) -> Batch:
        target_count = len(self._held_out_tokens) - 1
        length = min(self._context_length, target_count)
        window_count = min(_MAX_HELD_OUT_WINDOWS, target_count // length)
        offsets = np.linspace(0, target_count - length, window_count, dtype=int)
        return _slice_windows(self._held_out_tokens, offsets, length)

    def generate_text(self, model: Model, seed: int) -> str:
        """Sample a continuation of the corpus's first character."""
        tokens, rng = [int(self._training_tokens[0])], np.random.default_rng(seed)
        while len(tokens) < _SAMPLE_LENGTH:
            logits = np.asarray(model(mx.array([tokens[-self._context_length :]]))[0, -1])
            tokens.append(int(np.argmax(logits + _TEMPERATURE * rng.gumbel(size=len(logits)))))
        return "".join(self._alphabet[token] for token in tokens)


def _slice_windows(tokens: np.ndarray, offsets: np.ndarray, length: int) -> Batch:
    indices = offsets[:, None] + np.arange(length)
    return mx.array(tokens[indices]), mx.array(tokens[indices + 1])


class _Transformer(Module):
    def __init__(self, alphabet_size: int, context_length: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet_size, _MODEL_WIDTH)
        self.embed_position = nn.Embedding(context_length, _MODEL_WIDTH)
        # The default activation, `nn.relu`, uses `mx.compile`, which needs a C++ compiler on CPUs.
        self.encoder = nn.TransformerEncoder(
            _LAYER_COUNT, _MODEL_WIDTH, _HEAD_COUNT, activation=lambda x: mx.maximum(x, 0)
        )
        self.head = nn.Linear(_MODEL_WIDTH, alphabet_size)

    def __call__(self, tokens: mx.array) -> mx.array:
        x = self.embed(tokens) + self.embed_position(mx.arange(tokens.shape[1]))
        logits: mx.array = self.head(self.encoder(x, "causal"))
        return logits
