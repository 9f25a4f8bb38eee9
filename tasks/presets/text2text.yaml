description: An encoder-decoder, on prompt and completion.
model_name: t5_small
learning_rate: 3e-4
predict_kwargs: {max_new_tokens: 64}
output_dir: outputs/text2text
logging_steps: 10
logging_first_step: true
save_strategy: epoch
models:
  t5_small: {model: google-t5/t5-small}
