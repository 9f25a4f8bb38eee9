import torch
from transformers import TrainerState

from trainersmith import Term
from trainersmith.losses import Loss


class Square(Loss):
    def __call__(self, outputs, batch):
        return {"square": Term(outputs**2, weight=2.0)}


def size_loss(outputs, batch):
    return outputs.abs()


def test_factors_multiply_the_weights_and_every_part_keeps_a_name():
    loss = 3 * (Square() - size_loss) + (lambda state: state.global_step / 10) * Square()

    terms = loss(torch.ones(2), {})

    weights = {name: term.weight_at(TrainerState(global_step=5)) for name, term in terms.items()}
    assert weights == {"square": 6, "size": -3, "square_2": 1}


def test_sum_adds_a_list_of_losses():
    assert list(sum([Square(), Square()])(torch.ones(2), {})) == ["square", "square_2"]
