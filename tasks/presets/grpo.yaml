description: Raises reward_funcs by GRPO, on text, chat or embedding prompts.
model_name: smollm2_135m
learning_rate: 1e-6
max_completion_length: 64
predict_kwargs: {max_new_tokens: 64}
output_dir: outputs/grpo
logging_steps: 10
logging_first_step: true
save_strategy: epoch
models:
  distilgpt2: {model: distilbert/distilgpt2}
  gpt2: {model: openai-community/gpt2}
  smollm2_135m: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
