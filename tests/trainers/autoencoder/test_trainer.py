import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    VideoMAEConfig,
    VideoMAEForPreTraining,
    ViTMAEConfig,
    ViTMAEForPreTraining,
)

from trainersmith import AutoencoderTrainer, Term, losses, models
from trainersmith.errors import DataError, ModelError, SettingError

import tiny
from tiny_autoencoders import Bare, OwnLoss, Sequences, trainer_for

IMAGES = torch.rand(7, 1, 8, 8, generator=torch.Generator().manual_seed(0))
KL_WEIGHT = IMAGES.double().var(0, correction=0).sum().item() / 50


def ready_made(kind, **settings):
    torch.manual_seed(0)
    settings = {"input_shape": (1, 8, 8), "hidden_sizes": (), "latent_size": 32} | settings
    return getattr(models, kind)(getattr(models, f"{kind}Config")(**settings))


class Pretrained(PreTrainedModel):
    config_class = PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.body = OwnLoss(3)
        self.post_init()

    def forward(self, pixel_values):
        return self.body(pixel_values)


@pytest.mark.parametrize("build", [lambda: OwnLoss(3), lambda: Pretrained(PreTrainedConfig())])
def test_a_model_with_its_own_loss_trains_evaluates_and_predicts_without_labels(build):
    model, images = build(), torch.rand(3, 3, 16, 16)
    rows = [{"pixel_values": image} for image in images]
    # This rate overshoots, so the last checkpoint is not the best.
    args = tiny.arguments(
        max_steps=3, learning_rate=9, eval_strategy="steps", save_strategy="steps", save_steps=1,
        load_best_model_at_end=True, per_device_eval_batch_size=2,
    )  # fmt: skip

    def compute_metrics(p):
        return {"worst": abs(p.predictions - p.label_ids).max()}

    trainer = AutoencoderTrainer(model, args, train_dataset=rows, eval_dataset=rows, compute_metrics=compute_metrics)
    trainer.train()
    history = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    outputs, result = model(images), trainer.predict(rows)
    assert outputs["loss"].item() == pytest.approx(min(history), rel=1e-4) and min(history) < history[-1]
    torch.testing.assert_close(torch.tensor(result.predictions), outputs["logits"])
    assert result.metrics["test_kl_loss"] == pytest.approx(outputs["kl"].item(), rel=1e-4)
    assert result.metrics["test_worst"] == pytest.approx((outputs["logits"] - images).abs().max().item(), rel=1e-4)


def test_a_models_own_loss_is_exact_on_uneven_micro_batches():
    expected = tiny.gradient_of(lambda model: model(IMAGES)["loss"], OwnLoss())
    trainer = trainer_for(OwnLoss(), IMAGES, settings={"rows": 3, "accumulation": 3})
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


def test_a_models_own_loss_may_not_broadcast():
    class Broadcasts(Bare):
        def forward(self, x):
            logits = super().forward(x)[:, 0]
            return {"loss": (logits - x).square().mean(), "logits": logits}

    with pytest.raises(ModelError, match="never broadcast"):
        trainer_for(Broadcasts(), IMAGES).train()


class WithTerms(AutoencoderTrainer):
    def loss_terms(self, outputs, batch):
        return {"cubic": Term((outputs - batch["target"]).abs() ** 3)}


class WithComputeLoss(AutoencoderTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = ((outputs - inputs["x"]).abs() ** 3).mean()
        return (loss, outputs) if return_outputs else loss


@pytest.mark.parametrize(
    ("cls", "keywords"),
    [
        (WithTerms, {}),
        (WithComputeLoss, {}),
        (AutoencoderTrainer, {"compute_loss_func": lambda out, labels, **_: ((out - labels).abs() ** 3).mean()}),
    ],
)
def test_each_way_to_write_a_loss_trains_and_keeps_the_metrics(cls, keywords):
    model, rows = Bare(), [{"image": image, "label": 1} for image in IMAGES]
    trainer = cls(model, tiny.arguments(per_device_eval_batch_size=3), train_dataset=rows, **keywords)
    metrics, errors = trainer.evaluate(rows), (model(IMAGES) - IMAGES).abs()
    assert [metrics["eval_loss"], metrics["eval_mae"]] == pytest.approx(
        [(errors**3).mean().item(), errors.mean().item()]
    )
    expected = tiny.gradient_of(lambda model: ((model(IMAGES) - IMAGES).abs() ** 3).mean(), model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize(
    ("kind", "settings", "loss"),
    [
        ("Autoencoder", {}, losses.MSE()),
        ("VariationalAutoencoder", {}, losses.MSE(reduction="sum") + losses.KL(KL_WEIGHT)),
        ("VariationalAutoencoder", {"output_activation": "sigmoid"}, losses.BCE() + losses.KL(KL_WEIGHT)),
        ("VectorQuantizedAutoencoder", {}, losses.MSE() + losses.Codebook() + losses.Commitment()),
        ("SparseAutoencoder", {"k": 2, "dead_after_steps": 1}, losses.MSE() + losses.DeadLatents()),
    ],
)
def test_a_ready_made_model_gets_the_loss_that_suits_it(kind, settings, loss):
    default, given = (
        tiny.trained_gradient(
            trainer_for(
                ready_made(kind, **settings), IMAGES, loss=each, settings={"max_steps": 2, "learning_rate": 0.1}
            )
        )
        for each in (None, loss)
    )
    tiny.assert_same_gradient(default, given, tolerance=0)
    assert all(change.any() for change in default.values())


@pytest.mark.parametrize(("rows", "accumulation"), [(7, 1), (2, 4)])
def test_idle_steps_count_whole_optimizer_steps(rows, accumulation):
    model = ready_made("SparseAutoencoder", k=2)
    fired = (model(IMAGES).latent > 0).any(0)
    settings = {"rows": rows, "accumulation": accumulation, "max_steps": 3, "learning_rate": 0.0}
    trainer_for(model, IMAGES, settings=settings | {"eval_strategy": "steps"}, eval_dataset=-IMAGES).train()
    assert model.idle_steps.tolist() == [0 if each else 3 for each in fired]


@pytest.mark.parametrize("call", [lambda sae, x: sae(x).logits, lambda sae, x: sae.decode(sae.encode(x))])
def test_a_wrapped_sparse_autoencoder_counts_its_idle_steps(call):
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.sae = ready_made("SparseAutoencoder", k=2)

        def forward(self, x):
            return call(self.sae, 2 * x)

    model = Wrapper()
    fired = (model.sae(2 * IMAGES).latent > 0).any(0)
    (trainer := trainer_for(model, IMAGES, settings={"max_steps": 2, "learning_rate": 0.0})).train()
    assert trainer.evaluate()["eval_dead_latent_share"] == pytest.approx(1 - fired.float().mean().item())
    assert model.sae.idle_steps.tolist() == [0 if each else 2 for each in fired] and not fired.all()


@pytest.mark.parametrize("squash", [nn.Sigmoid(), lambda x: torch.sigmoid(x.flatten(1)).view_as(x)])
def test_a_second_sigmoid_is_refused(squash):
    class Squashed(Bare):
        def forward(self, x):
            return squash(super().forward(x))

    with pytest.raises(ModelError, match=r"ends in a sigmoid.*from_logits=False"):
        trainer_for(Squashed(), IMAGES, loss=losses.BCE()).train()
    expected = F.binary_cross_entropy(Squashed()(IMAGES), IMAGES, reduction="sum").item() / 7
    trainer = trainer_for(Squashed(), IMAGES, loss=losses.BCE(from_logits=False))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected)


def test_a_sigmoid_that_only_gates_is_no_second_sigmoid():
    class Gated(Bare):
        def forward(self, x):
            return super().forward(x) * x.sigmoid()

    torch.testing.assert_close(trainer_for(Gated(), loss=losses.BCE()).reconstruct(IMAGES), Gated()(IMAGES).sigmoid())


def test_a_tuple_with_a_posterior_gets_its_kl_term_or_a_warning(caplog):
    class Triple(Bare):
        def forward(self, x):
            return super().forward(x), *self.encoder(x).flatten(1).chunk(2, 1)

    def objective(model):
        output, mean, logvar = model(IMAGES)
        return ((output - IMAGES).square().sum() + 0.5 * (mean**2 + logvar.exp() - 1 - logvar).sum()) / 7

    trainer = trainer_for(Triple(), IMAGES, loss=losses.MSE(reduction="sum") + losses.KL())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), tiny.gradient_of(objective, Triple()))
    assert "no KL term" not in caplog.text
    trainer_for(Triple(), IMAGES, settings={"max_steps": 2}).train()
    assert caplog.text.count("no KL term") == 1


@pytest.mark.parametrize("kind", ["", "Variational", "VectorQuantized", "Sparse"])
def test_each_ready_made_model_learns_digits_with_its_defaults(kind, caplog):
    digits = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    model = getattr(models, f"{kind}Autoencoder")(getattr(models, f"{kind}AutoencoderConfig")(input_shape=(64,)))
    settings = {
        "rows": 64,
        "max_steps": 90 if kind.startswith("V") else 50,
        "optim": "adamw_torch",
        "learning_rate": 4e-3,
        "logging_steps": 999,
    }
    trainer = trainer_for(model, digits[:1500], settings=settings | {"per_device_eval_batch_size": 300})
    trainer.train()
    assert trainer.evaluate(digits[1500:])["eval_mse"] < 0.6 * digits[1500:].var(0).mean()
    assert "predicting the mean" not in caplog.text


def test_a_run_that_ends_at_the_mean_draws_a_warning(caplog):
    model, rows = nn.Linear(3, 3), 5 + torch.randn(20, 3)
    model.load_state_dict({"weight": torch.zeros(3, 3), "bias": rows.mean(0)})
    trainer_for(model, rows, settings={"learning_rate": 0.0}).train()
    variance = f"{rows.var(0, correction=0).mean():.3g}"
    assert f"MSE on the training rows is {variance}, and the mean's is {variance}" in caplog.text


def test_a_skipped_step_leaves_the_idle_steps_alone():
    model = ready_made("SparseAutoencoder", k=2)
    trainer_for(model, IMAGES * torch.nan).train()
    assert not model.idle_steps.any()


@pytest.mark.parametrize(
    ("kind", "settings", "loss"),
    [
        ("SparseAutoencoder", {"k": 2, "dead_after_steps": 2}, None),
        ("VariationalAutoencoder", {}, losses.BCE() + losses.KL(warmup_steps=5)),
    ],
)
def test_resume_is_bit_exact_with_noise_warm_ups_and_dead_latents(kind, settings, loss):
    run = {"rows": 2, "max_steps": 7, "learning_rate": 0.05, "noise": "gaussian", "save_strategy": "steps"}
    states = []
    for checkpoint in (None, "out/checkpoint-3"):
        trainer = trainer_for(ready_made(kind, **settings), IMAGES, settings=run | {"save_steps": 3}, loss=loss)
        trainer.train(resume_from_checkpoint=checkpoint)
        states.append(trainer.model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["VariationalAutoencoder", "VectorQuantizedAutoencoder", "SparseAutoencoder"])
def test_bf16_autocast_stays_near_single_precision(kind):
    results = []
    for bf16 in (False, True):
        settings = {"bf16": bf16, "learning_rate": 1e-3}
        trainer = trainer_for(ready_made(kind, output_activation="sigmoid"), IMAGES, settings=settings)
        trainer.train()
        results.append([trainer.evaluate()["eval_mse"], trainer.reconstruction_error(IMAGES).mean().item()])
        assert trainer.interpolate(*IMAGES[:2]).dtype == trainer.sample(1).dtype == torch.float32
        type(trainer.accelerator.state)._reset_state(reset_partial_state=True)
    assert results[1] == pytest.approx(results[0], rel=0.1)


def test_activation_checkpointing_runs_the_bodies_again_and_changes_no_gradient():
    gradients, calls = [], []
    for checkpointing in (False, True):
        model = ready_made("VariationalAutoencoder", body="conv", hidden_sizes=(3, 2))
        model.encoder[0].register_forward_hook(lambda *_, on=checkpointing: calls.append(on))
        trainer = trainer_for(model, IMAGES, settings={"activation_checkpointing": checkpointing, "run_checks": False})
        gradients.append(tiny.trained_gradient(trainer))
    tiny.assert_same_gradient(*gradients)
    assert calls == [False, True, True]


# ---- Other libraries' models ----


def mae(**settings):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    sizes |= {f"decoder_{name}": size for name, size in sizes.items()}
    return ViTMAEForPreTraining(ViTMAEConfig(image_size=8, patch_size=2, num_channels=1, **sizes, **settings))


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_a_masked_autoencoder_trains_and_its_patches_become_an_image(norm_pix_loss):
    model, noise = mae(norm_pix_loss=norm_pix_loss), torch.rand(7, 16)
    rows = [{"pixel_values": image, "noise": each} for image, each in zip(IMAGES, noise, strict=True)]
    patches = model(IMAGES, noise=noise).logits.detach().transpose(1, 2)
    trainer = trainer_for(model, rows, settings={"rows": 3, "accumulation": 3})
    torch.testing.assert_close(torch.tensor(trainer.predict(rows).predictions), F.fold(patches, 8, 2, stride=2))
    torch.testing.assert_close(trainer.encode(rows), model.vit(IMAGES, noise=noise).last_hidden_state)
    expected = tiny.gradient_of(lambda model: model(IMAGES, noise=noise).loss, model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert trainer.evaluate(IMAGES)["eval_loss"] == trainer.evaluate(IMAGES)["eval_loss"]


def test_normalised_patches_are_compared_with_normalised_targets_and_so_leak_nothing():
    images = torch.rand(7, 1, 4, 4).repeat_interleave(2, 2).repeat_interleave(2, 3) + 0.1 * IMAGES
    result = trainer_for(mae(norm_pix_loss=True)).predict(images)
    patches = F.unfold(images, 2, stride=2)
    patches = (patches - patches.mean(1, keepdim=True)) / (patches.var(1, keepdim=True) + 1e-6).sqrt()
    torch.testing.assert_close(torch.tensor(result.label_ids), F.fold(patches, 8, 2, stride=2), atol=1e-4, rtol=1e-4)
    assert result.metrics["test_explained_variance"] < 0.05 and "test_psnr" not in result.metrics


@pytest.mark.parametrize("norm_pix_loss", [False, True])
def test_a_video_autoencoder_is_measured_on_the_patches_that_it_predicts(norm_pix_loss):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    sizes |= {f"decoder_{name}": size for name, size in sizes.items()}
    config = VideoMAEConfig(image_size=4, patch_size=2, num_frames=4, norm_pix_loss=norm_pix_loss, **sizes)
    model, videos, hidden = VideoMAEForPreTraining(config), torch.randn(5, 4, 3, 4, 4), torch.rand(5, 8).argsort(1) < 5
    rows = [{"pixel_values": video, "bool_masked_pos": each} for video, each in zip(videos, hidden, strict=True)]
    trainer = trainer_for(model, rows, settings={"rows": 3, "accumulation": 2})
    # Without `norm_pix_loss`, the model's own loss is on pixels from before ImageNet's normalisation.
    errors = trainer.reconstruct(rows) - torch.tensor(trainer.predict(rows).label_ids)
    errors = errors * (1 if norm_pix_loss else torch.tensor([0.229, 0.224, 0.225])[:, None, None])
    own = model(videos, hidden).loss.item()
    assert errors[errors.abs() < 15].square().mean().item() == pytest.approx(own, rel=1e-3)
    assert not norm_pix_loss or trainer.evaluate()["eval_mse"] == pytest.approx(own, rel=1e-3)
    expected = tiny.gradient_of(lambda model: model(videos, hidden).loss, model)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert (trainer.predict(videos).label_ids != -100).mean() == 0.75  # Bare videos get a random mask.


def diffusers_model(name, **settings):
    import diffusers

    sizes = {"in_channels": 1, "out_channels": 1, "block_out_channels": (4,), "norm_num_groups": 2}
    return getattr(diffusers, name)(latent_channels=2, **sizes, **settings)


def test_autoencoder_kl_trains_on_mse_by_default_and_reloads_its_best_checkpoint():
    model = diffusers_model("AutoencoderKL")
    expected = tiny.gradient_of(lambda model: F.mse_loss(model(IMAGES).sample, IMAGES), model)
    settings = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = trainer_for(model, IMAGES, settings=settings)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    torch.testing.assert_close(trainer.encode(IMAGES), model.encode(IMAGES).latent_dist.mean, atol=1e-4, rtol=1e-4)
    latents = torch.randn(2, 2, 8, 8, generator=torch.Generator().manual_seed(3))
    torch.testing.assert_close(trainer.sample(2, seed=3), model.decode(latents).sample)


def test_activation_checkpointing_reaches_a_diffusers_model():
    model, calls = diffusers_model("AutoencoderKL"), []
    expected = tiny.gradient_of(lambda model: F.mse_loss(model(IMAGES).sample, IMAGES), model)
    model.decoder.mid_block.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    trainer = trainer_for(model, IMAGES, settings={"activation_checkpointing": True})
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)
    assert sum(calls) == 2


def test_autoencoder_kl_gives_its_posterior_to_the_kl_loss():
    model = diffusers_model("AutoencoderKL")
    expected = tiny.gradient_of(lambda model: model.encode(IMAGES).latent_dist.kl().mean(), model)
    trainer = trainer_for(model, IMAGES, loss=0 * losses.MSE() + losses.KL())
    assert trainer.evaluate()["eval_mse"] != pytest.approx(F.mse_loss(model(IMAGES).sample, IMAGES).item(), rel=1e-3)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("loss", [None, losses.MSE() + losses.Codebook() * 0.25 + losses.Commitment(beta=1)])
def test_vq_model_trains_its_codebook(loss):
    model = diffusers_model("VQModel", num_vq_embeddings=5)

    def objective(model):
        outputs = model(IMAGES)
        return F.mse_loss(outputs.sample, IMAGES) + outputs.commit_loss

    codes, expected = model.quantize(model.encode(IMAGES).latents)[2][2], tiny.gradient_of(objective, model)
    trainer = trainer_for(model, IMAGES, loss=loss, settings={"rows": 3, "accumulation": 3})
    assert trainer.evaluate()["eval_codebook_use"] == pytest.approx(len(codes.unique()) / 5)
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


# ---- After training ----


class WithEncode(Bare):
    def encode(self, x):
        return 2 * self.encoder(x), None


class WithLatent(Bare):
    def forward(self, x):
        return {"reconstruction": super().forward(x), "z": 3 * self.encoder(x)}


@pytest.mark.parametrize(("model", "factor"), [(Bare, 1), (WithEncode, 2), (WithLatent, 3)])
def test_latents_come_from_encode_the_output_or_the_encoder(model, factor):
    torch.testing.assert_close(trainer_for(model()).encode(IMAGES), factor * Bare().encoder(IMAGES))


def test_a_model_without_latents_or_a_decoder_is_told_what_to_add():
    with pytest.raises(ModelError, match="`encode` method"):
        trainer_for(nn.Linear(2, 2)).encode(torch.ones(1, 2))
    with pytest.raises(ModelError, match="`decode` method"):
        trainer_for(mae(), IMAGES).sample(1)


def test_reconstruction_error_is_each_rows_mse_without_noise_or_a_target_column():
    trainer = trainer_for(Bare(), settings={"noise": "gaussian", "input_column": "a", "target_column": "b"})
    expected = (Bare()(IMAGES) - IMAGES).square().mean((1, 2, 3))
    for rows in (IMAGES, iter(IMAGES), [{"a": image} for image in IMAGES]):
        torch.testing.assert_close(trainer.reconstruction_error(rows), expected)


def test_uneven_sequences_come_back_without_padding():
    model, sequences = Sequences(), [torch.randn(length, 3) for length in (2, 4, 1, 3)]
    trainer, alone = trainer_for(model), [model(x[None], torch.ones(1, len(x)))[0] for x in sequences]
    torch.testing.assert_close(trainer.reconstruct(sequences), alone)
    torch.testing.assert_close(trainer.encode(sequences), [model.encoder(x) for x in sequences])
    errors = torch.stack([F.mse_loss(*pair) for pair in zip(alone, sequences, strict=True)])
    torch.testing.assert_close(trainer.reconstruction_error(sequences), errors)


def test_interpolation_decodes_the_line_between_two_latents():
    model = Bare()
    start, end = model.encoder(IMAGES[:2])
    expected = model.decoder(torch.stack([start + (end - start) * step / 4 for step in range(5)])).sigmoid()
    torch.testing.assert_close(trainer_for(model, loss=losses.BCE()).interpolate(*IMAGES[:2], steps=5), expected)


def test_a_variational_model_is_sampled_from_its_prior():
    model = ready_made("VariationalAutoencoder")
    trainer, latents = trainer_for(model, loss=losses.BCE() + losses.KL()), torch.manual_seed(4) and torch.randn(5, 32)
    torch.testing.assert_close(trainer.sample(5, seed=4), model.decoder(latents).sigmoid())
    assert not torch.equal(trainer.sample(1), trainer.sample(1))


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head, self.classes = nn.Linear(2, 6), nn.Linear(3, 2), nn.Embedding(4, 2)

    def forward(self, x, label, size):
        mean, logvar = self.encoder(x).chunk(2, 1)
        return {"logits": self.decode(mean, label, size), "mean": mean, "logvar": logvar}

    def decode(self, latents, label, size):
        return (self.head(latents) + self.classes(label)) * size[:, None]


def test_sampling_and_interpolation_take_a_models_conditions():
    model, rows = (
        Conditional(),
        [{"x": [1.0, 2.0], "label": 1, "size": 1.0}, {"x": [0.0, 1.0], "label": 3, "size": 4.0}],
    )
    trainer, latents = trainer_for(model, rows), torch.manual_seed(4) and torch.randn(4, 3)
    sampled = trainer.sample(4, seed=4, conditions={"label": [0, 1, 2, 3], "size": 2.0})
    torch.testing.assert_close(sampled, model.decode(latents, torch.arange(4), torch.full((4,), 2.0)))

    start, end = model.encoder(torch.tensor([row["x"] for row in rows]))[:, :3]
    line, sizes = torch.stack([start + (end - start) * step / 3 for step in range(4)]), torch.arange(1.0, 5)
    torch.testing.assert_close(trainer.interpolate(*rows, 4), model.decode(line, torch.tensor([1, 1, 3, 3]), sizes))
    fixed = trainer.interpolate(*rows, 4, conditions={"label": 0})
    torch.testing.assert_close(fixed, model.decode(line, torch.zeros(4, dtype=torch.long), sizes))

    with pytest.raises(DataError, match=r"conditions \['label', 'size'\]"):
        trainer.sample(2)
    with pytest.raises(SettingError, match=r"\['colour'\].*\['label', 'size'\]"):
        trainer.sample(2, conditions={"colour": 1})


def test_a_model_without_a_prior_is_sampled_like_its_latents():
    model = ready_made("Autoencoder", input_shape=(2,), latent_size=2)
    rows = 5 + torch.randn(100, 2) @ torch.tensor([[3.0, 2.0], [0.0, 1.0]])
    samples = trainer_for(model, rows, settings={"per_device_eval_batch_size": 500}).sample(8000)
    reconstructions = model(rows).logits
    torch.testing.assert_close(samples.mean(0), reconstructions.mean(0), atol=0.05, rtol=0)
    torch.testing.assert_close(samples.T.cov(), reconstructions.T.cov(), atol=0.01, rtol=0.1)


def test_inference_runs_in_eval_mode_and_puts_each_mode_back():
    model = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.9), nn.Identity().eval())
    rows = torch.randn(5, 2)
    torch.testing.assert_close(trainer_for(model).reconstruct(rows), model[0](rows))
    assert [module.training for module in model] == [True, True, False]


@pytest.mark.parametrize(("data", "message"), [([], "no rows"), ({"x": IMAGES[0]}, "in a list")])
def test_inference_refuses_what_is_not_rows(data, message):
    with pytest.raises(DataError, match=message):
        trainer_for(Bare()).encode(data)
