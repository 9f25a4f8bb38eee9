import pytest
import torch

from trainersmith.core.checks.causality import check_causal
from trainersmith.core.checks.vocabulary import check_token_ids
from trainersmith.errors import DataError, ModelError

import tiny

IDS = torch.tensor([[3, 4, 5, 6]])


def test_only_a_model_that_sees_its_labels_is_refused():
    model, labels = tiny.lm(), torch.tensor([[-100, -100, 5, 6]])
    check_causal(model, {"input_ids": IDS}, labels)
    model.config.is_causal = False
    with pytest.raises(ModelError, match="can see the tokens"):
        check_causal(model, {"input_ids": IDS}, labels)

    mask = torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"attention_mask": mask}), with_kwargs=True)
    check_causal(model, {"input_ids": IDS}, labels)


@pytest.mark.parametrize(("column", "value"), [("input_ids", 7), ("input_ids", -100), ("labels", 7), ("labels", -1)])
def test_an_id_outside_the_vocabulary_is_named(column, value):
    batch, sizes = {"input_ids": IDS, "labels": torch.tensor([[-100, 0, 5, 6]])}, {"input_ids": 7, "labels": 7}
    check_token_ids(batch, sizes)
    with pytest.raises(DataError, match=f"token id {value} in '{column}'"):
        check_token_ids(batch | {column: torch.tensor([[value]])}, sizes)
