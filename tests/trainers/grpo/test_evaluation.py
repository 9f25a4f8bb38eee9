import pytest
import torch

from trainersmith import CustomGRPOTrainer

import policies
import tiny


class Scripted(CustomGRPOTrainer):
    def generate_completions(self, model, batch):
        return [
            [5 + len(prompt)] * (row % 2 + len(prompt) % 3) + [tiny.EOS] for row, prompt in enumerate(batch["prompt"])
        ]


@pytest.mark.parametrize("loss_type", ["dapo", "bnpo", "grpo"])
@pytest.mark.parametrize("batch_size", [2, 6])
def test_evaluation_does_not_depend_on_the_batch_size(loss_type, batch_size):
    model, reference = policies.Recurrent(), policies.Recurrent()
    settings = {"num_generations_eval": 2, "per_device_eval_batch_size": batch_size, "use_bias_correction_kl": False}
    grpo = policies.trainer(
        model, Scripted, arguments={"ref_model": reference}, beta=0.5, loss_type=loss_type, **settings
    )
    metrics = grpo.evaluate(["a" * length for length in range(1, 8)])

    rows = grpo.reward_funcs[0].rows
    behind = [policies.log_probs_alone(reference, row) - policies.log_probs_alone(model, row) for row in rows]
    kl = [each.exp() - each - 1 for each in behind]
    losses = [0.5 * each - advantage for each, advantage in zip(kl, policies.advantages(rows, 2), strict=True)]
    loss = torch.stack([each.mean() for each in losses]).mean() if loss_type == "grpo" else torch.cat(losses).mean()
    expected = {
        "eval_loss": loss.item(),
        "eval_kl": torch.cat(kl).mean().item(),
        "eval_reward": sum(row["reward"] for row in rows) / 14,
        "eval_rewards/recorded/mean": sum(row["reward"] for row in rows) / 14,
        "eval_completions/mean_length": sum(len(row["ids"]) for row in rows) / 14,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
