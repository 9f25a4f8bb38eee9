import pytest
import torch

from trainersmith.core.loading.columns import KeepColumns


def stack_everything(rows):
    return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize("keep", [True, False])
def test_a_column_that_the_collator_fails_on_goes_around_it(keep):
    batch = KeepColumns(stack_everything, ["x"], keep)([{"x": 1, "note": "a"}, {"x": 2, "note": "b"}])
    assert batch["x"].tolist() == [1, 2]
    assert batch.get("note") == (["a", "b"] if keep else None)
