"""`outputs.hidden`, beside the hidden states of each row run alone."""

import pytest
import torch
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration

from trainersmith.core.scoring.scorer import Scorer
from trainersmith.errors import LossError

import tiny
from wrappers import Wrapper

IDS = torch.tensor([[0, 0, 5, 6, 7, 8], [9, 10, 11, 12, 13, 0], [0, 14, 15, 16, 0, 0]])
INPUTS = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
LABELS = IDS.masked_fill((IDS != 0).cumsum(1).le(1) | (IDS == 0), -100)


def alone(model, layer):
    expected = torch.zeros(*IDS.shape, 16)
    for row, ids in enumerate(IDS):
        states = model(ids[ids != 0][None], output_hidden_states=True).hidden_states[layer]
        expected[row, LABELS[row] != -100] = states[0, :-1]
    return expected


@pytest.mark.parametrize("layer", [-1, 0, 1])
@pytest.mark.parametrize("plain_reason", [None, "asked"])
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: Wrapper(lm=model)], ids=["bare", "wrapped"])
def test_each_state_is_the_one_that_predicts_its_label(layer, plain_reason, wrap):
    model, scorer, weights = tiny.lm(), Scorer(plain_reason), torch.randn(*IDS.shape, 16)
    expected = tiny.gradient_of(lambda each: (alone(each, layer) * weights).sum(), model)
    # The second call has learned from the first which layers to keep.
    for _ in range(2):
        torch.testing.assert_close(scorer(wrap(model), INPUTS, LABELS).hidden(layer), alone(model, layer))
        actual = tiny.gradient_of(
            lambda each: (scorer(wrap(each), INPUTS, LABELS).hidden(layer) * weights).sum(), model
        )
        tiny.assert_same_gradient(actual, expected)


def test_an_inner_layer_has_the_dropout_of_the_logits_and_is_run_once_after_the_first_time():
    model, scorer = tiny.lm(attention_dropout=0.5).train(), Scorer()
    outputs = scorer(model, INPUTS, LABELS)
    torch.testing.assert_close(outputs.hidden(2), outputs.hidden())
    with tiny.Lookups(model.get_input_embeddings()) as lookups:
        scorer(model, INPUTS, LABELS).hidden(1)
    assert lookups.positions == (IDS != 0).sum()


def test_an_encoder_decoder_gives_its_decoders_states():
    model = T5ForConditionalGeneration(T5Config(vocab_size=20, d_model=8, d_ff=8, num_layers=1, num_heads=1)).eval()
    inputs = {"input_ids": IDS + 1, "decoder_input_ids": IDS[:, :4]}
    expected = model(**inputs, output_hidden_states=True).decoder_hidden_states
    for layer in (0, -1):
        torch.testing.assert_close(Scorer()(model, inputs, IDS[:, 1:5]).hidden(layer), expected[layer])


class Bigram(nn.Module):
    def __init__(self, returns_states):
        super().__init__()
        self.embedding, self.head, self.returns_states = nn.Embedding(20, 4), nn.Linear(4, 20), returns_states

    def forward(self, input_ids):
        states = self.embedding(input_ids)
        return {"logits": self.head(states)} | ({"hidden_states": (states,)} if self.returns_states else {})


def test_a_module_without_a_backbone_returns_its_own_states():
    model = Bigram(returns_states=True)
    outputs = Scorer()(model, INPUTS, LABELS)
    torch.testing.assert_close(outputs.hidden(), model.embedding(IDS.roll(1, 1)) * (LABELS != -100)[..., None])
    with pytest.raises(LossError, match="out of range"):
        outputs.hidden(1)
    with pytest.raises(LossError, match="Return them from forward"):
        Scorer()(Bigram(returns_states=False), INPUTS, LABELS).hidden()
