"""What `torchrun` starts: `worker.py ENGINE JOB...`. Each process writes its results under the current folder."""

import faulthandler
import gc
import pickle
import re
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from trainersmith.errors import SettingError
from trainersmith.losses import Adversarial

import faulty
import jobs

# DeepSpeed compiles an extension during its first job.
SECONDS_FOR_A_JOB = 180


def saved_lm(tied=False, **kwargs):
    """Under ZeRO-3, this partitions the model as it loads."""
    return AutoModelForCausalLM.from_pretrained(f"lm-tied-{tied}", **kwargs)


def sharded_lm(tied=False):
    return saved_lm(tied, distributed_config=DistributedConfig(fsdp_size=2))


def zero(stage):
    config = {
        "zero_optimization": {
            "stage": stage,
            # By default, parameters as small as these are never partitioned.
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
            "reduce_bucket_size": 10_000,
            "allgather_bucket_size": 10_000,
        },
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
    }
    return {"deepspeed": config}


ENGINES = {
    "ddp": dict,
    "zero2": lambda: zero(2),
    "zero3": lambda: zero(3),
    "fsdp2": lambda: {"lm": sharded_lm, "resumes": False, "save_only_model": True},
}


def sigterm_on_one_process(folder, lm, **settings):
    whole = jobs.dropout(lm, output_dir=f"{folder}/run", **settings)
    whole.train()
    whole.save_model(f"{folder}/trained")
    settings |= {"output_dir": f"{folder}/again", "save_strategy": "no"}
    stopped = jobs.dropout(lm, enable_jit_checkpoint=True, **settings)
    if stopped.args.process_index == 1:
        stopped.add_callback(faulty.on("on_substep_end", 2, lambda: signal.raise_signal(signal.SIGTERM)))
    stopped.train()
    again = jobs.dropout(lm, **settings)
    again.train(resume_from_checkpoint=True)
    again.save_model(f"{folder}/resumed")
    return {"stopped_at": stopped.state.global_step}


def refusals(folder, lm, resumes, **settings):
    """What can't be done under FSDP2, and the remedy that one of the messages offers."""

    def gpt2(plan=None):
        config = DistributedConfig(fsdp_size=2, fsdp_plan=plan)
        return lambda: AutoModelForCausalLM.from_pretrained("gpt2-tiny", distributed_config=config)

    settings["output_dir"] = f"{folder}/run"
    with pytest.raises(SettingError, match="can't resume"):
        jobs.causal_lm(lm, **settings).train(resume_from_checkpoint=True)
    with pytest.raises(SettingError, match="load_best_model_at_end"):
        jobs.causal_lm(lm, load_best_model_at_end=True, eval_strategy="steps", **settings)
    plan = {"transformer.wte": "keep_full_weight", "lm_head": "keep_full_weight"}
    with pytest.raises(SettingError, match=re.escape(f"fsdp_plan={plan}")):
        jobs.embeds(gpt2(), **settings)
    return jobs.embeds(gpt2(plan), **settings).train().training_loss


def refused_losses(folder, lm, resumes=False, **settings):
    """The message of each trainer that can't be built."""
    choices = {
        "learned_loss": {"loss": jobs.WeightedSpread()},
        "adversarial": {"loss": Adversarial(nn.Linear(2, 1), adaptive_weight=True)},
        "ema": {"ema_decay": 0.9},
    }
    messages = {}
    for name, choice in choices.items():
        try:
            jobs.causal_lm_step_term(lm, output_dir=f"{folder}/run", **choice, **settings)
        except SettingError as error:
            messages[name] = str(error)
    return messages


SCENARIOS = {scenario.__name__: scenario for scenario in (sigterm_on_one_process, refusals, refused_losses)}


def main(engine, *names):
    gc.freeze()
    for name in names:
        # A job that fails or hangs ends the launch, since the processes would be out of step from then on.
        Path(name).mkdir(exist_ok=True)
        faulthandler.dump_traceback_later(SECONDS_FOR_A_JOB, exit=True)
        settings = {"lm": saved_lm, "ddp_backend": "gloo", **ENGINES[engine]()}
        scenario = SCENARIOS.get(name) or partial(jobs.run, getattr(jobs, name))
        result = scenario(name, **settings)
        Path(name, f"result-{PartialState().process_index}.pickle").write_bytes(pickle.dumps(result))
        PartialState().wait_for_everyone()
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state()
        GradientState._reset_state()


if __name__ == "__main__":
    main(*sys.argv[1:])
