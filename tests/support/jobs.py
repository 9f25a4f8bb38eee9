"""One small job for each trainer, run both on one process and on two.

A job is a function of `lm`, which builds a language model as the engine needs it, and of the trainer's settings.
Nine training rows and seven evaluation rows leave the last batch short, and in training one process has none of it.
"""

import os
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForImageTextToText, T5Config, T5ForConditionalGeneration

import trainersmith as ts
from trainersmith import StepTerm, Term, losses, models

import multimodal
import tiny
import wrappers

WORDS = ["a", "to be or", "no", "the quick brown fox", "seven", "hi there", "x y", "jumps over", "lazy dogs lie"]


def arguments(cls=ts.LossArguments, **overrides):
    """Four rows a batch over all processes. With so large an epsilon, Adam follows the gradient's scale."""
    rows = 4 // int(os.environ.get("WORLD_SIZE", 1))
    settings = {"rows": rows, "per_device_eval_batch_size": rows, "accumulation": 2, "max_steps": 4}
    settings |= {"optim": "adamw_torch", "adam_epsilon": 1.0, "learning_rate": 0.1}
    settings |= {"lr_scheduler_type": "linear", "save_strategy": "steps", "save_steps": 1}
    return tiny.arguments(cls, **(settings | overrides))


def data(rows):
    return {"train_dataset": rows, "eval_dataset": rows[:7]}


def vectors(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def new_lm(tied=False):
    return tiny.lm(tie_word_embeddings=tied)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Network(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 4))

    def forward(self, x):
        return self.layers(x)


def regression_rows():
    masks = vectors(9, 4) > 0.3
    return [{"x": x, "labels": y, "known": mask} for (x, y), mask in zip(vectors(9, 2, 4), masks, strict=True)]


def two_terms(outputs, batch):
    return {"fit": Term((outputs - batch["labels"]) ** 2, per="known"), "size": Term(outputs.abs(), weight=0.3)}


def loss(lm, **settings):
    return ts.LossTrainer(Network(), arguments(**settings), **data(regression_rows()), loss=two_terms)


def stream(lm, **settings):
    streams = {name: Stream(rows) for name, rows in data(regression_rows()).items()}
    return ts.LossTrainer(Network(), arguments(**settings), **streams, loss=two_terms)


def compiled(lm, **settings):
    return loss(lm, torch_compile=True, torch_compile_backend="eager", **settings)


def nan_on_one_process(lm, **settings):
    rows = regression_rows()
    poisoned = [*rows[:2], rows[2] | {"x": rows[2]["x"] * torch.nan}, *rows[3:]]
    args = arguments(train_sampling_strategy="sequential", lr_scheduler_type="constant", **settings)
    return ts.LossTrainer(Network(), args, train_dataset=poisoned, eval_dataset=rows[:7], loss=two_terms)


def dropout(lm, **settings):
    return ts.LossTrainer(Network(dropout=0.3), arguments(**settings), **data(regression_rows()), loss=two_terms)


class LearnedLoss(nn.Module):
    """Its second weight has a gradient only in batches with a large input, so at times on one process alone."""

    def __init__(self):
        super().__init__()
        self.weight, self.rare = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(()))

    def forward(self, outputs, batch):
        is_large = batch["x"].amax(1) > 1.5
        rare = is_large * self.rare * outputs.square().sum(1) if is_large.any() else torch.zeros(len(outputs))
        return {"fit": Term((self.weight * outputs - batch["labels"]) ** 2, per="known"), "rare": rare}


def learned_loss(lm, **settings):
    args = arguments(max_grad_norm=0.5, loss_learning_rate=0.3, **settings)
    return ts.LossTrainer(Network(), args, **data(regression_rows()), loss=LearnedLoss())


class TwoViews(ts.LossTrainer):
    def run_model(self, model, batch):
        return model(batch["x"]), model(batch["labels"])


def contrastive(lm, dropout=0.0, **settings):
    info_nce = losses.InfoNCE(0.5, symmetric=True, learn_temperature=True)
    return TwoViews(Network(dropout), arguments(**settings), **data(regression_rows()), loss=info_nce)


def contrastive_dropout(lm, **settings):
    return contrastive(lm, dropout=0.3, **settings)


class OwnScale(TwoViews):
    """The model's `scale` is read by the term's function alone, so only a step's first backward pass reaches it."""

    def loss_terms(self, outputs, batch):
        return StepTerm(lambda left, right: (self.model.scale * left @ right.T).logsumexp(1).mean(), *outputs)


def step_term_reads_the_model(lm, **settings):
    model = Network()
    model.scale = nn.Parameter(torch.tensor(2.0))
    return OwnScale(model, arguments(**settings), **data(regression_rows()))


class MeanTeacher(ts.LossTrainer):
    def prepare_batch(self, model, batch):
        return {**batch, "known": batch["known"] | (self.ema_model(batch["x"]) > 0)}

    def loss_terms(self, outputs, batch):
        return two_terms(outputs, batch) | {"consistency": (outputs - self.ema_model(batch["x"])) ** 2}


def mean_teacher(lm, **settings):
    return MeanTeacher(Network(), arguments(ema_decay=0.7, **settings), **data(regression_rows()))


def token_rows():
    """In order, the second process's first batch has no supervised token, and the first's needs no padding."""
    ids = [tiny.tokenizer()(text)["input_ids"] for text in ["abc", "def", *WORDS[1:8]]]
    return [{"input_ids": row, "labels": [-100] * len(row) if i in (2, 3) else row} for i, row in enumerate(ids)]


def own_loss(lm, **settings):
    args = arguments(train_sampling_strategy="sequential", **settings)
    return ts.LossTrainer(lm(), args, **data(token_rows()), processing_class=tiny.tokenizer())


def focal(outputs, batch):
    focus = (1 - outputs.log_probs.exp()) ** 2
    return {"focal": Term(-focus * outputs.log_probs, per="token"), "entropy": Term(-outputs.entropy, "token", 0.1)}


def causal_lm(lm, **settings):
    args = arguments(ts.CausalLMArguments, train_sampling_strategy="sequential", **settings)
    return ts.CausalLMTrainer(lm(), args, **data(token_rows()), processing_class=tiny.tokenizer(), loss=focal)


def causal_lm_tied(lm, **settings):
    args = arguments(ts.CausalLMArguments, activation_checkpointing=True, max_grad_norm=0.5, **settings)
    return ts.CausalLMTrainer(
        lm(tied=True), args, **data(WORDS), processing_class=tiny.tokenizer(), compute_metrics=label_logit
    )


def causal_lm_prefixes(lm, **settings):
    """Every fourth row starts with an instruction. On two processes only the first has such rows, which then meet."""
    rows = ["answer in a word: " * (place % 4 == 0) + word for place, word in enumerate(WORDS)]
    args = arguments(ts.CausalLMArguments, train_sampling_strategy="sequential", **settings)
    return ts.CausalLMTrainer(lm(), args, **data(rows), processing_class=tiny.tokenizer())


def label_logit(prediction):
    """The mean logit of the labels, for which evaluation must gather whole logits."""
    logits, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"label_logit": float(logits[(*(labels != -100).nonzero(), labels[labels != -100])].mean())}


def wrapped_lm(lm, **settings):
    args = arguments(ts.CausalLMArguments, **settings)
    model = wrappers.OwnLoss(lm())
    return ts.CausalLMTrainer(model, args, **data(WORDS), processing_class=tiny.tokenizer(), loss=focal)


def class_weighted_lm(lm, **settings):
    model = wrappers.OwnLoss(lm(), weight=torch.linspace(0.2, 3, tiny.VOCAB))
    args = arguments(ts.CausalLMArguments, train_sampling_strategy="sequential", **settings)
    return ts.CausalLMTrainer(model, args, **data(token_rows()), processing_class=tiny.tokenizer())


def preferences(lm, **settings):
    rows = [{"prompt": word, "chosen": " yes", "rejected": " " + WORDS[i - 1]} for i, word in enumerate(WORDS)]

    def state_size(outputs, batch):
        return {"state_size": outputs.rejected.hidden()[..., :4].square().sum((1, 2))}

    loss, args = losses.DPO(tiny.lm("gpt2"), beta=0.02) + state_size, arguments(ts.CausalLMArguments, **settings)
    return ts.CausalLMTrainer(lm(), args, **data(rows), processing_class=tiny.tokenizer(), loss=loss)


def causal_lm_compiled(lm, **settings):
    return causal_lm(lm, torch_compile=True, torch_compile_backend="eager", **settings)


def spread(outputs, batch):
    """A term that couples rows of different lengths, with a mask among its tensors."""
    supervised = batch["labels"] != -100
    term = StepTerm(lambda values, mask: values[mask].square().sum().add(1).sqrt(), outputs.log_probs, supervised)
    return {"spread": term}


def causal_lm_step_term(lm, loss=spread, **settings):
    args = arguments(ts.CausalLMArguments, train_sampling_strategy="sequential", max_grad_norm=0.5, **settings)
    return ts.CausalLMTrainer(lm(), args, **data(token_rows()), processing_class=tiny.tokenizer(), loss=loss)


class WeightedSpread(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, outputs, batch):
        return {"spread": spread(outputs, batch)["spread"].scaled(self.weight)}


def causal_lm_learned_loss(lm, **settings):
    return causal_lm_step_term(lm, WeightedSpread(), **settings)


def autoencoder_trainer(model_class, sizes, settings, **extra):
    torch.manual_seed(0)
    model = model_class(model_class.config_class(input_shape=(6,), **sizes))
    return ts.AutoencoderTrainer(model, arguments(ts.AutoencoderArguments, **settings), **data(vectors(9, 6)), **extra)


def autoencoder(lm, **settings):
    return autoencoder_trainer(models.Autoencoder, {"hidden_sizes": [8], "latent_size": 3}, settings)


def adversarial(lm, norm=nn.Identity, **settings):
    torch.manual_seed(1)
    discriminator = nn.Sequential(nn.Linear(6, 5), norm(), nn.Tanh(), nn.Linear(5, 1))
    terms = losses.L1() + losses.Adversarial(discriminator, start_step=1, adaptive_weight=True)
    terms, settings = terms + losses.MMD(whole_step=True), {"max_grad_norm": 0.2, **settings}
    return autoencoder_trainer(models.Autoencoder, {"hidden_sizes": [8], "latent_size": 3}, settings, loss=terms)


def adversarial_batch_norm(lm, **settings):
    """Each process's discriminator gathers other statistics."""
    return adversarial(lm, lambda: nn.BatchNorm1d(5), dataloader_drop_last=True, **settings)


def table_autoencoder(lm, **settings):
    torch.manual_seed(0)
    model = models.Autoencoder(models.AutoencoderConfig(input_shape=(4,), hidden_sizes=[8], latent_size=2))
    rows = [
        {"a": None if row % 4 == 1 else 1000 * a, "b": b, "kind": "xy"[row % 2], "label": int(row % 3 == 0)}
        for row, (a, b) in enumerate(vectors(9, 2).tolist())
    ]
    return ts.AutoencoderTrainer(model, arguments(ts.AutoencoderArguments, **settings), **data(rows))


def sparse_autoencoder(lm, **settings):
    return autoencoder_trainer(models.SparseAutoencoder, {"latent_size": 32, "k": 2, "dead_after_steps": 1}, settings)


def series_autoencoder(lm, **settings):
    """An ensemble on windows, whose held-out error is measured after each step."""
    torch.manual_seed(0)
    model = models.Autoencoder(models.AutoencoderConfig(input_shape=(2, 2), hidden_sizes=[4], latent_size=2, members=2))
    rows = [{"a": a, "b": b, "label": int(row == 3)} for row, (a, b) in enumerate(vectors(13, 2).tolist())]
    settings |= {"window": 2, "patience_steps": 4}
    return ts.AutoencoderTrainer(model, arguments(ts.AutoencoderArguments, **settings), **data(rows))


def activations(lm, activation="jump_relu", **settings):
    """Two epochs of 13 tokens, in buffers of up to 8."""
    texts, torch_lm = ["abcd", "ef", "ghijk", "lmn", "opqr"], tiny.lm()
    sets = {name: ts.ActivationDataset(torch_lm, texts, tiny.tokenizer(), layer=1, buffer_size=8) for name in data([])}
    config = models.SparseAutoencoderConfig(input_shape=(16,), latent_size=32, k=4, activation=activation)
    return ts.AutoencoderTrainer(
        models.SparseAutoencoder(config), arguments(ts.AutoencoderArguments, **settings), **sets
    )


def batch_top_k(lm, **settings):
    return activations(lm, "batch_top_k", **settings)


def quantized_autoencoder(lm, **settings):
    sizes = {"hidden_sizes": [8], "latent_size": 3, "codebook_size": 8}
    return autoencoder_trainer(models.VectorQuantizedAutoencoder, sizes, settings)


def noisy_vae(lm, **settings):
    warming_up = losses.MSE() + losses.KL() * (lambda state: state.global_step / 4)
    settings |= {"noise": "gaussian"}
    return autoencoder_trainer(models.VariationalAutoencoder, {"hidden_sizes": [8]}, settings, loss=warming_up)


def pairs():
    return [{"prompt": text, "completion": answer} for text, answer in zip(WORDS, reversed(WORDS), strict=True)]


def encoder_decoder(lm, **settings):
    sizes = {"vocab_size": tiny.VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=tiny.PAD))
    args = arguments(ts.EncoderDecoderArguments, **settings)
    return ts.EncoderDecoderTrainer(model, args, **data(pairs()), processing_class=tiny.tokenizer())


def vowels(prompts, samples):
    return [float(sum(map(sample.count, "aeiou"))) + len(set(sample)) for sample in samples]


def text_loss(lm, **settings):
    args = arguments(ts.TextLossArguments, num_samples=2, max_sample_length=5, **settings)
    return ts.TextLossTrainer(lm(), args, **data(pairs()), processing_class=tiny.tokenizer(), text_loss=vowels)


def with_vectors(rows):
    return [row | {"prompt_embeds": vectors(1 + i % 3, 9, 5)[:, i].tolist()} for i, row in enumerate(rows)]


def projector():
    torch.manual_seed(0)
    return nn.Linear(5, 16)


def embeds(lm, **settings):
    """In order, the second process's first batch has no vectors."""
    args = arguments(ts.EmbedsArguments, train_sampling_strategy="sequential", **settings)
    rows = with_vectors(pairs())
    rows[2:4] = pairs()[2:4]
    model = lm().requires_grad_(False)
    return ts.EmbedsTrainer(model, args, **data(rows), processing_class=tiny.tokenizer(), prompt_encoder=projector())


def embeds_slots(lm, **settings):
    """In order, each process's first batch lacks a slot that the other's has. Two slots share an encoder."""
    names = ["a", "a", "b", "c"]
    rows = [
        row | {"prompt": f"{row['prompt']}<embeds:{names[i % 4]}>", names[i % 4]: vectors(1 + i % 3, 9, 5)[:, i]}
        for i, row in enumerate(pairs())
    ]
    encoders = {"a": projector(), **dict.fromkeys("bc", projector())}
    args = arguments(ts.EmbedsArguments, train_sampling_strategy="sequential", **settings)
    return ts.EmbedsTrainer(lm(), args, **data(rows), processing_class=tiny.tokenizer(), prompt_encoder=encoders)


def with_set_completions(trainer_class):
    """Each completion is the greedy one, cut and ended according to its row's place among all processes."""

    class SetCompletions(trainer_class):
        def generate_completions(self, model, batch):
            greedy = super().generate_completions(model, batch)
            places = enumerate(greedy, start=self.args.process_index * len(greedy))
            return [[*(i for i in ids[: place % 4] if i != tiny.EOS), 3 + place, tiny.EOS] for place, ids in places]

    return SetCompletions


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def grpo_trainer(trainer_class, model, rows, settings, **extra):
    """One group of eight completions a step, shared between the processes."""
    own = {"num_generations": 8, "num_generations_eval": 2, "max_completion_length": 5, "beta": 0.1}
    args = arguments(ts.CustomGRPOConfig, **own | {"activation_checkpointing": False} | settings)
    datasets = {name: Dataset.from_list(part) for name, part in data(rows).items()}
    return trainer_class(model, reward, args, **datasets, **{"processing_class": tiny.tokenizer()} | extra)


def prompts():
    return [{"prompt": text} for text in WORDS]


def grpo(lm, **settings):
    return grpo_trainer(with_set_completions(ts.CustomGRPOTrainer), lm(), prompts(), {"top_k": 1, **settings})


def grpo_skipped_rows(lm, **settings):
    """The first four completions of each group get its mean reward, so one process has no advantage at all."""
    trainer = grpo(lm, beta=0.0, **settings)
    trainer.reward_funcs = [lambda completion_ids, **_: [1 + (ids[-2] > 6) * (-1) ** ids[-2] for ids in completion_ids]]
    return trainer


def embeds_grpo(lm, **settings):
    cls, rows = with_set_completions(ts.EmbedsGRPOTrainer), with_vectors(prompts())
    return grpo_trainer(cls, lm(tied=True), rows, {"top_k": 1, **settings}, prompt_encoder=projector())


def picture_rows():
    """Their patches lie end to end, so a repeated row's have to be found among them."""
    pictures = [multimodal.picture(seed, (16, 8 + 8 * (seed % 2))) for seed in range(len(WORDS))]
    return [
        {"prompt": word, "completion": word[::-1], "image": each} for word, each in zip(WORDS, pictures, strict=True)
    ]


def vision_model(lm, name):
    """On two processes it is loaded, as the language models are, because ZeRO-3 partitions a model as it is built."""
    return getattr(multimodal, name)() if lm is new_lm else AutoModelForImageTextToText.from_pretrained(name)


def pictures(lm, **settings):
    args = arguments(ts.CausalLMArguments, **settings)
    return ts.CausalLMTrainer(
        vision_model(lm, "qwen2_vl"), args, **data(picture_rows()), processing_class=multimodal.qwen2_vl_processor()
    )


def grpo_pictures(lm, **settings):
    rows = [row | {"image": other["image"]} for row, other in zip(prompts(), picture_rows(), strict=False)]
    trainer_class = with_set_completions(ts.CustomGRPOTrainer)
    return grpo_trainer(
        trainer_class,
        vision_model(lm, "llava"),
        rows,
        {"top_k": 1, **settings},
        processing_class=multimodal.llava_processor(),
    )


def grpo_own_loss(lm, **settings):
    """A group lies across the processes, and the last evaluation batch leaves one of them only repeated rows."""

    class Own(with_set_completions(ts.CustomGRPOTrainer)):
        def compute_advantages(self, rewards, batch):
            lengths = batch["completion_mask"].view(*rewards.shape, -1).cumsum(2)
            return (rewards - rewards.mean(1, keepdim=True))[..., None] / lengths

        def loss_terms(self, outputs, batch):
            return {"grpo": outputs.policy_loss, "length": Term(outputs.log_probs.sum(1), weight=0.1)}

    def compute_metrics(result):
        return {"best": result.rewards.reshape(-1, 2).max(1).sum(), "completions": len(result.completions)}

    return grpo_trainer(Own, lm(), prompts(), {"top_k": 1, **settings}, compute_metrics=compute_metrics)


def several_sets(lm, **settings):
    """One set is a stream, and each has its own loss."""
    sets = {"keep": pairs(), "forget": Stream(pairs()[:5])}
    args, loss = arguments(ts.CausalLMArguments, **settings), {"forget": -0.1 * losses.Focal()}
    return ts.CausalLMTrainer(lm(), args, None, sets, {"forget": pairs()[:7]}, tiny.tokenizer(), loss=loss)


def grpo_logits(lm, **settings):
    """The loss reads the logits and a hidden state, and no log-probability."""

    def loss(outputs, batch):
        spread = outputs.map_logits(lambda logits: logits.std(-1))
        return {"spread": Term(spread, "token"), "size": Term(outputs.hidden().square().mean(-1), "token")}

    return grpo_trainer(
        with_set_completions(ts.CustomGRPOTrainer), lm(), prompts(), {"top_k": 1, **settings}, loss=loss
    )


def grpo_dynamic(lm, **settings):
    """A prompt of even length gives a group of equal rewards."""

    class FlatOrNot(with_set_completions(ts.CustomGRPOTrainer)):
        def generate_completions(self, model, batch):
            pairs = zip(batch["prompt"], super().generate_completions(model, batch), strict=True)
            return [ids if len(prompt) % 2 else [5, tiny.EOS] for prompt, ids in pairs]

    return grpo_trainer(FlatOrNot, lm(), prompts(), {"top_k": 1, "dynamic_sampling_rounds": 3, **settings})


def sampled_grpo(lm, **settings):
    """It samples freely, every second step, and reaches a second epoch."""
    rows, own = with_vectors(prompts()[:2]), {"steps_per_generation": 4}
    return grpo_trainer(ts.EmbedsGRPOTrainer, lm(), rows, own | settings, prompt_encoder=projector())


def weights_in(folder):
    if Path(folder, "processor_config.json").exists():
        # transformers saves these families under names that depend on how it loaded them.
        model, found = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
        assert not found["missing_keys"] and not found["unexpected_keys"]
        return model.state_dict()
    weights = {name: value for file in Path(folder).glob("*.safetensors") for name, value in load_file(file).items()}
    assert weights
    if (averaged := Path(folder, "ema")).exists():
        weights |= {f"ema/{name}": value for name, value in weights_in(averaged).items()}
    return weights


def run(job, folder, lm=new_lm, resumes=True, **settings):
    """Train, evaluate, predict, and train again from the first checkpoint. The weights are left in `folder`."""
    trainer = job(lm, output_dir=f"{folder}/run", **settings)
    trainer.train()
    fast_paths = trainer.fast_path_report() if hasattr(trainer, "fast_path_report") else {}
    trainer.save_model(f"{folder}/trained")
    metrics = trainer.evaluate()
    wrapper = getattr(trainer.model_wrapped, "_orig_mod", trainer.model_wrapped)
    result = {
        "engine": [
            "FSDP2" if isinstance(wrapper, FSDPModule) else type(wrapper).__name__,
            trainer.accelerator.num_processes,
        ],
        "logs": [_figures(log) for log in trainer.state.log_history if "loss" in log],
        "metrics": _figures(metrics),
        "fast paths": {name: status.reason for name, status in fast_paths.items()},
    }
    if trainer.is_deepspeed_enabled:
        result["engine"].append(wrapper.zero_optimization_stage())
    if job in (loss, stream):
        result["predictions"] = trainer.predict(trainer.eval_dataset).predictions
    if resumes:
        again = job(lm, output_dir=f"{folder}/again", **settings | {"save_strategy": "no"})
        again.train(resume_from_checkpoint=f"{folder}/run/checkpoint-1")
        again.save_model(f"{folder}/resumed")
    return result


def _figures(log):
    """Without timings, and without the statistics of GRPO that TRL takes batch by batch."""
    words = ("time", "second", "std", "max_", "min_", "terminated")
    return {name: value for name, value in log.items() if not any(word in name for word in words)}
