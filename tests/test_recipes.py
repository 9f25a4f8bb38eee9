"""Each recipe in the manual, trained beside a plain PyTorch loop over the whole of each step's rows."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
IMPORTS, *SECTIONS = re.split(r"^## ", PAGE, flags=re.MULTILINE)
RECIPES = {section.partition("\n")[0]: "".join(BLOCK.findall(section)) for section in SECTIONS}
STEPS, RATE = 3, 0.01


def before_training(title):
    """The recipe's variables just before it trains. It will take plain SGD steps, in which a wrong scale shows."""
    names = {}
    exec(BLOCK.search(IMPORTS)[1], names)
    names["brief"] |= {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0.0, "use_cpu": True}
    exec(RECIPES[title].partition("trainer.train()")[0], names)
    return names


def descend(loss, *modules_and_rates):
    """One step of SGD on each module, from the gradient of `loss` alone."""
    pairs = [(p, rate) for module, rate in modules_and_rates for p in module.parameters()]
    gradients = torch.autograd.grad(loss, [p for p, _ in pairs], materialize_grads=True)
    for (parameter, rate), gradient in zip(pairs, gradients, strict=True):
        parameter.data -= rate * gradient


def assert_trains_to(trainer, modules, expected):
    """Training moves each of `modules` as far as the plain loop has moved its twin in `expected`."""
    start = [nn.utils.parameters_to_vector(module.parameters()).detach() for module in modules]
    trainer.train()
    for before, *pair in zip(start, modules, expected, strict=True):
        actual, wanted = (nn.utils.parameters_to_vector(module.parameters()) - before for module in pair)
        assert wanted.abs().max() > 0
        torch.testing.assert_close(actual, wanted, rtol=0, atol=2e-3 * wanted.abs().max().item())


def whole(trainer):
    return torch.utils.data.default_collate(list(trainer.train_dataset))


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_is_short(title):
    assert 0 < len(RECIPES[title].splitlines()) < 25


def test_learned_loss_weights():
    trainer = before_training("Learned loss weights")["trainer"]
    (model, loss), batch = copy.deepcopy((trainer.model, trainer.loss)), whole(trainer)
    for _ in range(STEPS):
        errors = (model(batch["input"]) - torch.stack([batch["age"], batch["height"]], 1)).square().mean(0)
        descend((errors / loss.log_variance.exp() + loss.log_variance).sum(), (model, RATE), (loss, 0.05))
    assert_trains_to(trainer, (trainer.model, trainer.loss), (model, loss))


def test_a_contrastive_encoder():
    trainer = before_training("A contrastive encoder")["trainer"]
    (model, loss), batch = copy.deepcopy((trainer.model, trainer.loss)), whole(trainer)
    for _ in range(STEPS):
        queries, documents = model.encoder(batch["query"]), model.encoder(batch["document"])
        scores = F.cosine_similarity(queries[:, None], documents, dim=-1) / loss.log_temperature.exp()
        descend(-(scores.log_softmax(0) + scores.log_softmax(1)).diag().mean() / 2, (model, RATE), (loss, RATE))
    assert_trains_to(trainer, (trainer.model, trainer.loss), (model, loss))


def test_a_vqgan():
    names = before_training("A VQGAN")
    trainer, images = names["trainer"], names["images"]
    model, critic = copy.deepcopy((trainer.model, names["patches"]))
    for step in range(STEPS):
        out = model(images)
        error, fooling = F.l1_loss(out.logits, images), -critic(out.logits).mean()
        codes = F.mse_loss(out.quantized, out.latent.detach()) + 0.25 * F.mse_loss(out.latent, out.quantized.detach())
        last = model.decoder[-1].weight
        first, second = (torch.autograd.grad(each, last, retain_graph=True)[0].norm() for each in (error, fooling))
        descend(error + codes + (step >= 1) * 0.8 * first / (second + 1e-4) * fooling, (model, RATE))
        if step >= 1:
            hinge = F.relu(1 - critic(images)).mean() + F.relu(1 + critic(out.logits.detach())).mean()
            descend(hinge / 2, (critic, RATE))
    assert_trains_to(trainer, (trainer.model, names["patches"]), (model, critic))


def test_a_mean_teacher():
    trainer = before_training("A mean teacher")["trainer"]
    model, teacher, batch = copy.deepcopy(trainer.model), copy.deepcopy(trainer.model), whole(trainer)
    for step in range(STEPS):
        logits, target = model(batch["input"]), teacher(batch["other_view"]).softmax(1).detach()
        descend(F.cross_entropy(logits, batch["labels"]) + 10 * F.mse_loss(logits.softmax(1), target), (model, RATE))
        for average, weight in zip(teacher.parameters(), model.parameters(), strict=True):
            average.data = 0.9 * average.data + 0.1 * weight.data if step else weight.data.clone()
    assert_trains_to(trainer, (trainer.model, trainer.ema_model), (model, teacher))


def test_a_masked_diffusion_language_model():
    trainer = before_training("A masked-diffusion language model")["trainer"]
    for module in trainer.model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    model, drawn, prepare = copy.deepcopy(trainer.model), [], trainer.prepare_batch
    start = copy.deepcopy(trainer.model.state_dict())
    trainer.prepare_batch = lambda *arguments: drawn.append(prepare(*arguments)) or drawn[-1]
    trainer.train()

    for step in range(STEPS):
        total, tokens = 0, 0
        for batch in drawn[2 * step : 2 * step + 2]:
            for row, length in enumerate(batch["attention_mask"].sum(1)):
                noisy, clean = batch["input_ids"][row, :length], batch["clean"][row, :length]
                log_probs = model(noisy[None]).logits[0].log_softmax(1)[range(length), clean]
                total, tokens = total - log_probs[noisy == 1].sum() * batch["scale"][row].max(), tokens + length
        descend(total / tokens, (model, RATE))
    # The second run gets the first one's batches again.
    trainer.model.load_state_dict(start)
    replay = iter(drawn)
    trainer.prepare_batch = lambda *_: next(replay)
    assert_trains_to(trainer, [trainer.model], [model])
    # A row is masked at the rate that it is divided by, so the scale averages 1.
    scale = prepare(model, {"input_ids": torch.full((50, 20_000), 2)})["scale"]
    assert scale.mean().item() == pytest.approx(1, abs=0.02)


def log_probs_alone(model, prompt, completion):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(1)[range(len(completion)), completion]


def test_simpo():
    names = before_training("SimPO")
    trainer, encode = names["trainer"], names["tokenizer"].encode
    model = copy.deepcopy(trainer.model)
    for _ in range(STEPS):
        total = 0
        for row in names["rows"]:
            chosen, rejected = (
                log_probs_alone(model, encode(row["prompt"]), encode(row[side] + "<|endoftext|>")).mean()
                for side in ("chosen", "rejected")
            )
            total = total + F.softplus(1 - 2 * (chosen - rejected))
        descend(total / 16, (model, RATE))
    assert_trains_to(trainer, [trainer.model], [model])


def test_multi_token_prediction():
    trainer = before_training("Multi-token prediction")["trainer"]
    model, head = copy.deepcopy((trainer.model, trainer.loss))
    for _ in range(STEPS):
        first, second = [], []
        for ids in (row["input_ids"] for row in trainer.train_dataset):
            states = model.model(ids[None]).last_hidden_state[0]
            first.append(F.cross_entropy(model.lm_head(states[:-1]), ids[1:], reduction="none"))
            second.append(F.cross_entropy(F.linear(states[:-2], head.weight, head.bias), ids[2:], reduction="none"))
        descend(torch.cat(first).mean() + 0.3 * torch.cat(second).mean(), (model, RATE), (head, RATE))
    assert_trains_to(trainer, (trainer.model, trainer.loss), (model, head))


def log_probs_of(model, rows):
    return [log_probs_alone(model, row["input_ids"][:1].tolist(), row["input_ids"][1:].tolist()) for row in rows]


def test_unlearning_with_npo():
    names = before_training("Unlearning with NPO")
    trainer, sets, model = names["trainer"], names["sets"], copy.deepcopy(names["model"])
    before = torch.stack([each.sum() for each in log_probs_of(model, sets["forget"])]).detach()
    for _ in range(STEPS):
        ratios = (torch.stack([each.sum() for each in log_probs_of(model, sets["forget"])]) - before).exp()
        descend(
            20 * (1 + ratios**0.1).log().mean() - torch.cat(log_probs_of(model, sets["keep"])).mean(), (model, RATE)
        )
    assert_trains_to(trainer, [trainer.model], [model])


def test_replay():
    names = before_training("Replay")
    model = copy.deepcopy((trainer := names["trainer"]).model)
    for _ in range(STEPS):
        new, old = (-torch.cat(log_probs_of(model, names[name])).mean() for name in ("new", "old"))
        descend(new + 0.5 * old, (model, RATE))
    assert_trains_to(trainer, [trainer.model], [model])


def assert_follows_policy_gradient(title, advantages, extra=lambda model, rows, encode: 0):
    """Train a GRPO recipe, then take the same steps by hand on the completions that it sampled."""
    names = before_training(title)
    trainer, encode, rounds = names["trainer"], names["tokenizer"].encode, []

    def reward(prompts, completions, completion_ids, **_):
        rounds.append((prompts, completion_ids, torch.tensor(names["brevity"](completions))))
        return rounds[-1][2].tolist()

    trainer.reward_funcs = [reward]
    model, start = copy.deepcopy(trainer.model), nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    trainer.train()
    assert len(rounds) == STEPS
    by_prompt = {row["prompt"]: row for row in names["rows"]}
    for prompts, completions, rewards in rounds:
        weights = torch.cat([advantages(group) for group in rewards.view(-1, 4)])
        sums = [log_probs_alone(model, encode(p), c).sum() for p, c in zip(prompts, completions, strict=True)]
        policy = -(torch.stack(sums) * weights).sum() / sum(map(len, completions))
        descend(policy + extra(model, [by_prompt[prompt] for prompt in prompts], encode), (model, RATE))
    actual, wanted = (nn.utils.parameters_to_vector(each.parameters()) - start for each in (trainer.model, model))
    assert wanted.abs().max() > 0
    torch.testing.assert_close(actual, wanted, rtol=0, atol=2e-3 * wanted.abs().max().item())


def test_leave_one_out_advantages():
    def advantages(group):
        return torch.stack([group[i] - group[torch.arange(4) != i].mean() for i in range(4)])

    assert_follows_policy_gradient("Leave-one-out advantages", advantages)


def test_grpo_with_a_supervised_term():
    def supervised(model, rows, encode):
        shown = [encode(row["shown"]) for row in rows]
        return -0.5 * torch.stack([log_probs_alone(model, ids[:1], ids[1:]).mean() for ids in shown]).mean()

    assert_follows_policy_gradient(
        "GRPO with a supervised term", lambda r: (r - r.mean()) / (r.std() + 1e-4), supervised
    )
