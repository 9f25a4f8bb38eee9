"""Autoencoders of a language model's activations."""

from itertools import pairwise

import datasets
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn

from trainersmith import ActivationDataset, AutoencoderArguments, AutoencoderTrainer, models
from trainersmith.core.autoencoding.activations import TokenOrder
from trainersmith.errors import DataError, ModelError, SettingError

import tiny
from tiny_autoencoders import trainer_for

TEXTS = ["a cat sat", "x", "the dog ran off", "", "birds fly", "go on", "we all came home late", "up"]
TOKENIZER = tiny.tokenizer()
ROWS = [torch.tensor([ids]) for ids in TOKENIZER(TEXTS)["input_ids"] if len(ids) > 1]
TOKENS = sum(row.numel() - 1 for row in ROWS)


def states(lm, layer):
    with torch.no_grad():
        return torch.cat([lm.eval()(row, output_hidden_states=True).hidden_states[layer][0, 1:] for row in ROWS])


def activations(lm=None, layer=1, texts=TEXTS, **keywords):
    return ActivationDataset(tiny.lm() if lm is None else lm, texts, TOKENIZER, layer=layer, **keywords)


def in_order(data):
    return trainer_for(nn.Sequential(nn.Identity()), settings={"per_device_eval_batch_size": 7}).reconstruct(data)


def sae(**settings):
    torch.manual_seed(0)
    return models.SparseAutoencoder(models.SparseAutoencoderConfig(input_shape=(16,), latent_size=32, k=4, **settings))


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "bloom"])
def test_the_vectors_are_the_hidden_states_of_each_text_alone_without_its_first(family):
    lm = tiny.lm(family, **{"word_embed_proj_dim": 16} if family == "opt" else {})
    for layer in (0, 1, -1):
        torch.testing.assert_close(in_order(activations(lm, layer)), states(lm, layer), atol=1e-4, rtol=1e-4)


def test_a_submodule_is_named_through_an_adapter_and_in_a_module_of_ones_own():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.dropout = nn.Embedding(tiny.VOCAB, 5), nn.Dropout(0.5)
            self.mix = nn.GRU(5, 3, batch_first=True)

        def forward(self, ids):
            return self.mix(self.dropout(self.table(ids)))[0]

    adapted = get_peft_model(tiny.lm(), LoraConfig(target_modules=["q_proj"]))
    for layer in ("layers.0", 1):
        torch.testing.assert_close(in_order(activations(adapted, layer)), states(tiny.lm(), 1), atol=1e-4, rtol=1e-4)
    found = in_order(activations(own := Own(), "mix"))
    assert own.training
    torch.testing.assert_close(found, torch.cat([own.eval()(row)[0, 1:] for row in ROWS]).detach())


def test_padding_in_the_rows_is_left_out_and_long_texts_are_cut():
    padded = datasets.Dataset.from_dict(dict(TOKENIZER(TEXTS, padding=True, padding_side="left")))
    torch.testing.assert_close(in_order(ActivationDataset(tiny.lm(), padded, layer=1)), in_order(activations()))
    torch.testing.assert_close(in_order(activations(texts=list(padded["input_ids"]))), in_order(activations()))
    assert len(ActivationDataset(tiny.lm(), [[5, tiny.EOS, 6]], tiny.tokenizer("<eos>"), layer=1)) == 2
    assert len(activations(texts=iter(TEXTS), max_length=4)) == 16


def test_an_epoch_runs_each_token_once_within_its_buffer_and_no_padding_or_higher_layer():
    lm, read, above = tiny.lm(), [], []
    data = activations(lm, buffer_size=24)
    list(data)  # Whether texts can be packed is found out once.
    lm.model.embed_tokens.register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
    lm.model.layers[1].register_forward_pre_hook(lambda *_: above.append(None))
    data.set_epoch(1)
    expected = states(tiny.lm(), 1)
    order = torch.cdist(torch.stack(list(data)), expected).argmin(1).tolist()
    assert sum(read) == TOKENS + len(ROWS) and max(read) <= 24 + len(ROWS) and not above
    assert sorted(order) == list(range(TOKENS)) and len(data) == TOKENS
    assert sum(b == a + 1 for a, b in pairwise(order)) < TOKENS / 4
    data.set_epoch(2)
    assert not torch.allclose(torch.stack(list(data)), expected[order], atol=1e-3)


def test_each_of_two_processes_runs_about_half_of_the_texts_and_together_they_have_one_processs_rows():
    lm, read = tiny.lm(), []
    ids = torch.randint(tiny.VOCAB, (512, 33), generator=torch.Generator().manual_seed(0))
    data = ActivationDataset(lm, ids, layer=0)
    lm.model.embed_tokens.register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
    positions = torch.arange(len(data)).view(-1, 2, 512)

    def batches(order, positions):
        return torch.stack([order.columns_at(each).values["inputs"] for each in positions])

    halves = [batches(TokenOrder(data, 0, shared_rows=1024), positions[:, process]) for process in (0, 1)]
    assert sum(read) <= 1.15 * ids.numel()
    whole = batches(TokenOrder(data, 0), positions.flatten(1))
    assert torch.equal(torch.cat(halves, 1).sort(1).values, whole.sort(1).values)


def explained(model, inputs):
    """The reconstruction of a top-k model, from its weights."""
    scale, mean = model.config.input_scale, torch.tensor(model.config.input_mean)
    values = model.encoder((inputs - mean) * scale).relu()
    latents = values * (values >= values.topk(4).values[..., -1:])
    return (latents @ F.normalize(model.decoder[0].weight, dim=0).T + model.decoder[0].bias) / scale + mean, latents


@pytest.mark.parametrize(("rows", "accumulation", "size"), [(64, 1, 1.0), (9, 7, 1e-3)])
def test_the_gradient_is_that_of_the_scaled_activations_whatever_their_size(rows, accumulation, size):
    lm = tiny.lm()
    lm.model.embed_tokens.weight.data *= size
    inputs = states(lm, 0)
    inputs = (inputs - inputs.mean(0)) / inputs.var(0, correction=0).mean().sqrt()
    settings = {"rows": rows, "accumulation": accumulation, "dataloader_num_workers": 2}
    trainer = trainer_for(sae(), activations(lm, 0), settings=settings)
    expected = tiny.gradient_of(lambda model: (model(inputs).logits - inputs).square().mean(), sae())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.Sequential])
def test_the_scale_is_saved_with_the_model(wrap):
    (trainer := trainer_for(wrap(model := sae()), activations(), settings={"ema_decay": 0.5})).train()
    trainer.save_model("saved")
    inputs = states(tiny.lm(), 1)
    expected = explained(model, inputs)[0]
    assert model.config.input_scale == pytest.approx(inputs.var(0, correction=0).mean().item() ** -0.5, rel=1e-4)
    (again := trainer_for(wrap(sae()))).load_model("saved")
    loaded = [] if wrap is nn.Sequential else [models.SparseAutoencoder.from_pretrained("saved")]
    for each in (again.model, trainer.ema_model, *loaded):
        torch.testing.assert_close(each(inputs).logits, expected, atol=1e-4, rtol=1e-4)


def test_the_scale_belongs_to_the_weights_and_not_to_a_shared_config_or_the_folder_they_began_in():
    config = sae().config
    models.SparseAutoencoder(config).save_pretrained("untrained")
    builds = [models.SparseAutoencoder(config) for _ in range(2)]
    for layer, model in enumerate([*builds, models.SparseAutoencoder.from_pretrained("untrained")]):
        trainer_for(model, activations(layer=layer)).train()
        trainer_for(model)
        inputs = states(tiny.lm(), layer)
        assert model.config.input_scale == pytest.approx(inputs.var(0, correction=0).mean().item() ** -0.5, rel=1e-4)

    (twin := nn.Sequential(sae())).load_state_dict(nn.Sequential(model).state_dict())
    torch.testing.assert_close(twin(inputs).logits, explained(model, inputs)[0], atol=1e-4, rtol=1e-4)
    assert twin[0].config.input_scale == pytest.approx(model.config.input_scale)
    model.load_state_dict(sae().state_dict())
    torch.testing.assert_close(model(inputs).logits, sae()(inputs).logits)


@pytest.mark.parametrize("activation", ["batch_top_k", "jump_relu"])
def test_a_run_resumes_exactly_without_running_the_texts_that_it_has_passed(activation):
    def run(checkpoint=None, **settings):
        lm, read = tiny.lm(), []
        lm.model.embed_tokens.register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
        settings |= {"rows": 4, "accumulation": 2, "max_steps": 14, "learning_rate": 0.1}
        trainer = trainer_for(sae(activation=activation), activations(lm, buffer_size=16), settings=settings)
        trainer.train(checkpoint)
        return trainer.model.state_dict(), sum(read)

    whole, _ = run(save_strategy="steps", save_steps=4)
    for step in (4, 12):
        resumed, read = run(f"out/checkpoint-{step}", run_checks=False)
        torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert read < TOKENS + len(ROWS)


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_the_loss_recovered_is_the_share_of_the_way_back_from_a_layer_of_zeros(layer):
    lm = tiny.lm()
    (
        trainer := trainer_for(model := sae(), activations(lm, layer), settings={"per_device_eval_batch_size": 50})
    ).train()

    def loss(change):
        module = [lm.model.embed_tokens, lm.model.layers[0], lm.model.norm][layer]
        with module.register_forward_hook(lambda _, __, x: torch.cat([x[:, :1], change(x[:, 1:])], 1)):
            return sum(lm(row, labels=row).loss.item() * (row.numel() - 1) for row in ROWS)

    clean, spliced, zeroed = map(loss, [torch.clone, lambda x: explained(model, x)[0], torch.zeros_like])
    assert trainer.evaluate()["eval_loss_recovered"] == pytest.approx((zeroed - spliced) / (zeroed - clean), rel=1e-3)


def test_two_sets_of_a_half_precision_models_activations_train_together():
    lm, settings = tiny.lm().bfloat16(), {"rows": TOKENS}
    sets = {"one": activations(lm), "other": activations(lm, seed=1)}
    trainer = trainer_for(sae(input_scale=1.0), sets, settings=settings)
    inputs = in_order(sets["one"])
    expected = tiny.gradient_of(lambda model: 2 * (model(inputs).logits - inputs).square().mean(), sae())
    tiny.assert_same_gradient(tiny.trained_gradient(trainer), expected, 0.03)


def test_an_override_of_run_model_is_what_is_spliced_in_and_a_model_without_a_head_has_no_figure(caplog):
    class Copying(AutoencoderTrainer):
        def run_model(self, model, batch):
            return batch["inputs"]

    trainer = Copying(sae(), tiny.arguments(AutoencoderArguments, per_device_eval_batch_size=50))
    metrics = trainer.evaluate({"whole": activations(), "headless": activations(tiny.lm().model)})
    assert metrics["eval_whole_loss_recovered"] == 1 and "eval_headless_loss_recovered" not in metrics
    assert "LlamaModel isn't a causal language model" in caplog.text


def test_top_examples_are_the_tokens_on_which_a_latent_fires_most():
    (trainer := trainer_for(model := sae(), activations())).train()
    latents = explained(model, states(tiny.lm(), 1))[1].detach()
    latent = int((latents > 0).sum(0).argmax())
    places = [(row, position) for row, text in enumerate(TEXTS) for position in range(1, len(text))]
    values, best = latents[:, latent].topk(3)
    found = trainer.top_examples(latent, count=3)
    assert found.activation.tolist() == pytest.approx(values.tolist(), rel=1e-3)
    expected = [[TEXTS[r][p], TEXTS[r][max(p - 8, 0) : p + 1], TEXTS[r], r, p] for r, p in (places[n] for n in best)]
    assert found[["token", "context", "text", "row", "position"]].to_numpy().tolist() == expected
    assert len(trainer.top_examples(latent, count=999)) == (latents[:, latent] > 0).sum()
    with pytest.raises(SettingError, match="no latent 32"):
        trainer.top_examples(32)
    with pytest.raises(DataError, match="needs an ActivationDataset"):
        trainer.top_examples(0, torch.ones(2, 16))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"layer": 3}, "hidden states 0 to 2"),
        ({"layer": "blocks.0"}, "names no submodule.*model.layers.0"),
        ({"layer": "mlp"}, "names several submodules"),
        ({"layer": "rotary_emb", "texts": ["ab", "cd"]}, "not a vector for each token"),
        ({"layer": "model.layers"}, "never calls 'model.layers'"),
        ({"buffer_size": 0}, "`buffer_size` is 0"),
        ({"texts": ["a" * 97], "max_length": 200}, "Row 0 exceeds the model's context of 96"),
        ({"texts": "one text"}, "of the type str"),
        ({"texts": ["a", "b"]}, "No text has more than one token"),
        ({"texts": ["ab", None]}, "Row 1 of the texts is None"),
        ({"texts": [{"body": "ab"}]}, "needs `text` or `input_ids`"),
    ],
)
def test_bad_input_is_named(keywords, message):
    with pytest.raises((DataError, ModelError, SettingError), match=message):
        list(activations(**keywords))
