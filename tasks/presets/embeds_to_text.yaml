description: Text from vectors, through a prompt encoder and a frozen language model.
model_name: distilgpt2
freeze_lm: true
learning_rate: 1e-3
predict_kwargs: {max_new_tokens: 64}
output_dir: outputs/embeds_to_text
logging_steps: 10
logging_first_step: true
save_strategy: epoch
models:
  distilgpt2: {model: distilbert/distilgpt2}
  gpt2: {model: openai-community/gpt2}
  smollm2_135m: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
