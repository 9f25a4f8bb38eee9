"""Train a variational autoencoder on scikit-learn's digits, with no labels."""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from transformers import TrainingArguments, set_seed

from trainersmith import AutoencoderTrainer
from trainersmith.losses import BCE, KL
from trainersmith.models import VariationalAutoencoder, VariationalAutoencoderConfig

set_seed(0)
train_images, test_images = train_test_split(load_digits().images / 16, test_size=0.2, random_state=0)

config = VariationalAutoencoderConfig(input_shape=(1, 8, 8), hidden_sizes=(256, 128), latent_size=12)
args = TrainingArguments(
    "outputs/autoencoder",
    per_device_train_batch_size=64,
    per_device_eval_batch_size=360,
    num_train_epochs=50,
    learning_rate=5e-3,
    logging_steps=0.25,
    save_strategy="no",
    dataloader_pin_memory=False,
)
trainer = AutoencoderTrainer(
    VariationalAutoencoder(config),
    args,
    train_dataset=train_images,
    eval_dataset=test_images,
    loss=BCE() + KL(beta=0.1, warmup_steps=200),
)

before = trainer.evaluate()
trainer.train()
after = trainer.evaluate()
trainer.save_model()

print(f"\n{len(test_images)} held-out digits     before    after")
for name in ("mse", "explained_variance", "psnr", "ssim", "active_units"):
    print(f"{name:20}{before[f'eval_{name}']:10.3f}{after[f'eval_{name}']:9.3f}")
print(f"Reconstructions: {args.output_dir}/reconstructions-eval-{trainer.state.global_step}.png")
