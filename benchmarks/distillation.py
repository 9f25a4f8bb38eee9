"""On-policy distillation beside TRL's DistillationTrainer: reverse KL, 256 + 32 tokens, 8 samples a prompt, 2 steps.

Both models are SmolLM2-135M-Instruct in fp32, and the teacher's weights have a little noise.
"""

import tempfile
from dataclasses import replace

import torch
from grpo import CASES, MODEL, prompts
from harness import Measurement, isolated, parser, report, timed

CASE, SAMPLES = CASES["long-prompt"], 8


def train(ours: bool, device: str) -> Measurement:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback
    from trl import DistillationConfig, DistillationTrainer, GRPOConfig

    from trainersmith import CustomGRPOTrainer, losses

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model, teacher = (AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32) for _ in range(2))
    torch.manual_seed(0)
    for weight in teacher.requires_grad_(False).parameters():
        weight.mul_(1 + 0.03 * torch.randn_like(weight))
    # TRL draws one sample for each row, so it gets each prompt several times.
    rows = Dataset.from_dict(
        {"prompt": [text for text in prompts(tokenizer, CASE) for _ in range(1 if ours else SAMPLES)]}
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = {"per_device_train_batch_size": SAMPLES, "max_steps": CASE.steps, "shuffle_dataset": False}
        settings |= {"max_completion_length": CASE.completion_tokens, "learning_rate": 1e-6, "temperature": 1.0}
        settings |= {"generation_kwargs": {"min_new_tokens": CASE.completion_tokens}, "activation_checkpointing": False}
        settings |= {"bf16": False, "use_cpu": device == "cpu", "save_strategy": "no", "disable_tqdm": True}
        if ours:
            config, loss = (
                GRPOConfig(folder, num_generations=SAMPLES, **settings),
                losses.Distillation(teacher, divergence="reverse_kl"),
            )
            trainer = CustomGRPOTrainer(model, None, config, rows, None, tokenizer, loss=loss)
        else:
            trainer = DistillationTrainer(
                model, teacher, DistillationConfig(folder, beta=1.0, **settings), rows, None, tokenizer
            )
        trainer.remove_callback(PrinterCallback)
        measurement = timed(trainer.train, device)
    return replace(measurement, result=measurement.result.training_loss)


if __name__ == "__main__":
    device = parser(__doc__).parse_args().device
    measurements = {
        "CustomGRPOTrainer": isolated(train, True, device),
        "DistillationTrainer": isolated(train, False, device),
    }
    report("On-policy distillation", measurements)
    print("\nMean loss:", ", ".join(f"{each.result:.5f}" for each in measurements.values()))
