description: A class, or a number, for each text or pair of texts.
model_name: distilbert
learning_rate: 5e-5
per_device_train_batch_size: 16
output_dir: outputs/text_classification
logging_steps: 10
logging_first_step: true
save_strategy: epoch
models:
  distilbert: {model: distilbert/distilbert-base-uncased}
  roberta: {model: FacebookAI/roberta-base}
