import pytest
import torch
from torch import nn
from transformers import Trainer

from trainersmith import check_model
from trainersmith.errors import DataError, ModelError

import faulty
import tiny


def holding(**attributes):
    model = faulty.Regressor()
    for name, value in attributes.items():
        setattr(model.body, name, value)
    return model


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: nn.Parameter(torch.ones(3)) * 0.02, r"body\.extra is computed from a Parameter \(MulBackward0\)"),
        (lambda: [nn.Linear(2, 2)], r"body\.extra\[0\] is a module \(Linear\) in a plain list.*nn\.ModuleList"),
        (lambda: {"a": nn.Linear(2, 2)}, r"body\.extra\['a'\] is a module .* plain dict.*nn\.ModuleDict"),
        (lambda: [(nn.ReLU(), nn.Linear(2, 2))], r"body\.extra\[0\]\[1\] is a module"),
        (lambda: [nn.Parameter(torch.ones(1))], r"body\.extra\[0\] is a tensor .*nn\.ParameterList"),
        (lambda: torch.ones(1, requires_grad=True), r"body\.extra is a tensor .*nn\.Parameter"),
    ],
)
def test_what_would_not_train_is_named_before_the_first_step(value, message):
    with pytest.raises(ModelError, match=message):
        check_model(holding(extra=value()))
    trainer = faulty.trainer(holding(extra=value()))
    with pytest.raises(ModelError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


def test_checks_can_be_turned_off():
    assert faulty.trained(holding(extra=[nn.Linear(2, 2)]), run_checks=False).state.global_step == 8


def test_sound_idioms_pass():
    model = holding(teacher=[nn.Linear(2, 2).requires_grad_(False)], lstm=nn.LSTM(2, 2), constant=torch.ones(2))
    model.shortcuts = [model.head]
    model.transposed = model.head.weight.t()
    model.normed = nn.utils.spectral_norm(nn.Linear(2, 2))
    model.normed(torch.ones(2))
    assert check_model(model) is None
    assert check_model(tiny.lm()) is None


def test_a_model_with_nothing_to_train_is_an_error():
    with pytest.raises(ModelError, match="Regressor has no trainable parameter"):
        faulty.trained(faulty.Regressor().requires_grad_(False))


class Remembers(faulty.Regressor):
    def __init__(self, from_call=0, use=True):
        super().__init__()
        self.memory, self.calls, self.from_call, self.use = torch.zeros(4), 0, from_call, use

    def features(self, x):
        features = self.body(x) + (self.memory if self.use else 0)
        if self.calls >= self.from_call:
            self.memory = features.mean(0)
        self.calls += 1
        return features


@pytest.mark.parametrize("from_call", [0, 4])
def test_a_graph_kept_between_steps_is_named(from_call):
    with pytest.raises(ModelError, match=r"Remembers\.memory") as error:
        faulty.trained(Remembers(from_call))
    assert ".detach()" in str(error.value)


def test_a_tensor_computed_once_from_a_parameter_is_named_even_where_backward_would_not_fail():
    class Stale(faulty.Regressor):
        def features(self, x):
            return self.body(x) + self.shift

    model = Stale()
    model.shift = model.body[0].bias + 1
    for check in check_model, faulty.trained:
        with pytest.raises(ModelError, match=r"Stale\.shift keeps a graph \(AddBackward0\)"):
            check(model)


def test_an_activation_left_on_the_module_is_no_mistake():
    model = faulty.trained(Remembers(use=False)).model
    assert faulty.trained(model).state.global_step == 8


@pytest.mark.parametrize("steps", [1, 12])
def test_parameters_without_a_gradient_draw_one_warning(steps, caplog):
    class Detached(faulty.Regressor):
        def features(self, x):
            with torch.no_grad():
                return self.body(x)

    faulty.trained(Detached(), max_steps=steps)
    (message,) = [message for message in caplog.messages if "no gradient" in message]
    assert "body.0.weight" in message and "requires_grad_(False)" in message and "head" not in message


def test_a_branch_that_is_used_now_and_then_draws_no_warning(caplog):
    class Alternates(Remembers):
        def features(self, x):
            self.calls += 1
            return self.body(x) if self.calls % 3 == 0 else x

    faulty.trained(Alternates())
    assert "no gradient" not in caplog.text


def test_a_healthy_run_is_bit_for_bit_the_stock_one():
    job = {"collator": faulty.noisy_collator, "eval_data": faulty.rows(4), "eval_strategy": "epoch", "accumulation": 2}
    ours = faulty.trained(**job, save_strategy="steps", save_steps=2)
    stock = faulty.trained(**job, cls=Trainer)
    faulty.assert_identical(ours, stock)
    assert [log.get("loss") for log in ours.state.log_history] == [log.get("loss") for log in stock.state.log_history]


class EmptyStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter([])


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"data": []}, "train_dataset has no rows"),
        ({"data": EmptyStream()}, "train_dataset has no rows"),
        ({"rows": 16, "dataloader_drop_last": True}, "train_dataset has 12 rows, too few for one batch"),
        ({"eval_data": [], "eval_strategy": "epoch"}, "eval_dataset has no rows"),
        ({"eval_data": {"a": faulty.rows(), "b": []}, "eval_strategy": "epoch"}, r"eval_dataset\['b'\] has no rows"),
    ],
)
def test_an_empty_data_set_is_named_before_training(job, message):
    trainer = faulty.trainer(**job)
    with pytest.raises(DataError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0


@pytest.mark.parametrize("data", [[], EmptyStream()])
def test_evaluating_nothing_is_an_error(data):
    with pytest.raises(DataError, match=r"eval.* no rows"):
        faulty.trainer().evaluate(data)
