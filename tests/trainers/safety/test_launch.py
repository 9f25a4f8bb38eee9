import pytest
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from transformers.distributed import DistributedConfig

from trainersmith import CustomGRPOTrainer
from trainersmith.core.checks.launch import check_launch
from trainersmith.errors import SettingError

import faulty
import policies
import tiny


@pytest.mark.parametrize(
    ("size", "message"),
    [("cp_size", "Context .* whole rows"), ("sp_size", "Sequence .* whole rows"), ("tp_size", "Tensor .* share rows")],
)
def test_parallelism_that_splits_or_shares_rows_is_refused(size, message):
    trainer = faulty.trainer()
    # accelerate accepts such a configuration only among that many GPUs.
    trainer.accelerator.state.parallelism_config = ParallelismConfig(**{size: 2})
    with pytest.raises(SettingError, match=message):
        check_launch(trainer.model, trainer.accelerator, trainer.args)


def test_pipeline_parallelism_is_refused():
    model = tiny.lm()
    model.config.distributed_config = DistributedConfig(pp_size=2)
    with pytest.raises(SettingError, match="Pipeline parallelism"):
        faulty.trainer(model)


def test_processes_that_were_launched_together_but_run_alone_are_refused(monkeypatch):
    trainer = faulty.trainer()
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(SettingError, match=r"started 2 processes.*use_cpu=True"):
        check_launch(trainer.model, trainer.accelerator, trainer.args)


def test_grpo_refuses_fsdp1_and_names_the_launch_that_works():
    class UnderFsdp1(CustomGRPOTrainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            # accelerate keeps this plugin only on GPUs.
            self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=1, sync_module_states=False
            )

    with pytest.raises(SettingError, match="accelerate launch --use_fsdp --fsdp_version 2"):
        policies.trainer(tiny.lm(), UnderFsdp1)
