import copy
from dataclasses import dataclass

import pytest

from trainersmith import LossTrainer

import faulty
import tiny


@dataclass
class Config:
    scale: float = 2.0


@dataclass(frozen=True)
class FrozenConfig:
    scale: float = 2.0


class Configured(faulty.Regressor):
    def __init__(self, config):
        super().__init__()
        self.config = config

    def features(self, x):
        return self.body(x) * (self.config["scale"] if hasattr(self.config, "keys") else self.config.scale)


@pytest.mark.parametrize("config", [Config(), FrozenConfig(), {"scale": 2.0}])
@pytest.mark.parametrize("by_init", [False, True])
def test_a_module_with_a_config_of_its_own_trains_and_keeps_it(config, by_init):
    before, copies = copy.deepcopy(config), []
    trainer = LossTrainer(
        **({"model_init": lambda: Configured(config)} if by_init else {"model": Configured(config)}),
        args=tiny.arguments(report_to="tensorboard", eval_on_start=True, save_strategy="steps"),
        data_collator=faulty.noisy_collator,
        train_dataset=faulty.rows(),
        eval_dataset=faulty.rows(),
        processing_class=tiny.tokenizer(),
        callbacks=[faulty.on("on_train_begin", 0, lambda: copies.append(copy.deepcopy(trainer.model).config))],
    )
    assert trainer.model.config is config
    trainer.add_callback(faulty.on("on_step_begin", 0, lambda: copies.append(trainer.model.config)))
    assert trainer.train().global_step == 1
    assert trainer.model.config is config
    assert copies == [before, before]
