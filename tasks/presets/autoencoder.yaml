description: Reconstructs images, vectors, signals or tables, with no labels.
model_name: plain
learning_rate: 1e-3
num_train_epochs: 10
per_device_train_batch_size: 64
per_device_eval_batch_size: 64
output_dir: outputs/autoencoder
logging_steps: 10
logging_first_step: true
save_strategy: epoch
models:
  plain: {model: "trainersmith.models:Autoencoder"}
  conv: {model: "trainersmith.models:Autoencoder", model_config: {body: conv, hidden_sizes: [32, 64]}}
  vae: {model: "trainersmith.models:VariationalAutoencoder"}
  vq_vae: {model: "trainersmith.models:VectorQuantizedAutoencoder"}
  sparse: {model: "trainersmith.models:SparseAutoencoder"}
  conv1d: {model: "trainersmith.models:Autoencoder", model_config: {body: conv1d}}
