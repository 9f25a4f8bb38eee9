"""What `torchrun` starts: `worker.py ENGINE JOB...`. Each process writes its results under the current folder."""

import faulthandler
import gc
import pickle
import re
import signal
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback
from transformers.distributed import DistributedConfig
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from trainersmith import CausalLMTrainer, LossTrainer
from trainersmith.errors import SettingError
from trainersmith.losses import Adversarial

import faulty
import jobs
import tiny

# DeepSpeed compiles an extension during its first job.
SECONDS_FOR_A_JOB = 180


def saved_lm(tied=False, **kwargs):
    """Under ZeRO-3, this partitions the model as it loads."""
    return AutoModelForCausalLM.from_pretrained(f"lm-tied-{tied}", **kwargs)


def sharded_lm(tied=False, **kwargs):
    return saved_lm(tied, distributed_config=DistributedConfig(fsdp_size=2), **kwargs)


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
    uninterrupted = jobs.dropout(lm, output_dir=f"{folder}/run", **settings)
    uninterrupted.train()
    uninterrupted.save_model(f"{folder}/trained")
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


def two_means(folder, lm, **settings):
    """The message for a mean over tokens plus one over rows, where each process has one row of another length."""

    class TwoMeans(nn.Embedding):
        def forward(self, input_ids, labels):
            logits = super().forward(input_ids)
            return nn.functional.cross_entropy(logits.mT, labels) + logits[:, 0].square().mean()

    rows = [{"input_ids": row, "labels": row} for row in ([1, 2, 3], [4, 5, 6, 7, 1, 2])]
    args = tiny.arguments(rows=1, output_dir=folder, **settings)
    with pytest.raises(SettingError) as error:
        LossTrainer(TwoMeans(8, 8), args, None, rows).train()
    return str(error.value)


def whole(tensors):
    return [(each.full_tensor() if isinstance(each, DTensor) else each).detach().clone() for each in tensors]


def half_precision(folder, lm, resumes=True, **settings):
    """The weights of a bf16 run at its start and end, and each step's gradients."""

    def build(name):
        own = {"output_dir": f"{folder}/{name}", "learning_rate": 1e-3, "adam_epsilon": 1e-8}
        return jobs.causal_lm(partial(lm, tied=True, dtype=torch.bfloat16), **own, **settings)

    class Record(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            gradients.append(whole(each.grad for each in model.parameters()))

    trainer, gradients = build("run"), []
    start = whole(trainer.model.parameters())
    trainer.add_callback(Record())
    trainer.train()
    ends = [whole(trainer.model.parameters())]
    if resumes:
        (again := build("again")).train(f"{folder}/run/checkpoint-2")
        ends.append(whole(again.model.parameters()))
    return start, gradients, ends


def half_precision_checkpoints(folder, lm, **_):
    """For each kind of checkpoint that `fsdp=True` writes, the last weights of each run and of each resume."""
    rows = [{"input_ids": [3 + row, 9, 5, 7], "labels": [3 + row, 9, 5, 7]} for row in range(16)]

    def trained(cls, kind, resume=None):
        AcceleratorState._reset_state()
        fsdp = {"fsdp": True, "fsdp_config": {"state_dict_type": kind}, "ddp_backend": "gloo"}
        name = "resumed" if resume else cls.__name__
        args = jobs.arguments(output_dir=f"{folder}/{kind}/{name}", learning_rate=3e-4, adam_epsilon=1e-8, **fsdp)
        # accelerate chooses FSDP only for GPUs, but it runs on CPUs too.
        with mock.patch.dict(PartialState._shared_state, distributed_type=DistributedType.MULTI_GPU):
            trainer = cls(saved_lm(dtype=torch.bfloat16), args, train_dataset=rows)
            trainer.train(resume and f"{folder}/{kind}/{resume.__name__}/checkpoint-2")
        assert trainer.is_fsdp_enabled and isinstance(trainer.model, FSDPModule)
        states = list(trainer.optimizer.state.values())
        assert {int(state["step"]) for state in states} == {4}
        copies = [state["master_weight"] for state in states] if cls is CausalLMTrainer else []
        return whole(trainer.model.parameters()), whole(copies)

    pairs = [(cls, resume) for resume in (None, Trainer, CausalLMTrainer) for cls in (Trainer, CausalLMTrainer)]
    pairs.remove((Trainer, Trainer))
    return [
        {(cls.__name__, resume and resume.__name__): trained(cls, kind, resume) for cls, resume in pairs}
        for kind in ("FULL_STATE_DICT", "SHARDED_STATE_DICT")
    ]


SCENARIOS = {
    each.__name__: each
    for each in (
        sigterm_on_one_process,
        refusals,
        refused_losses,
        two_means,
        half_precision,
        half_precision_checkpoints,
    )
}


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
