description: A causal language model, on text, prompt and completion, or chat messages.
model_name: distilgpt2
learning_rate: 5e-5
predict_kwargs: {max_new_tokens: 64}
output_dir: outputs/text_generation
logging_steps: 10
logging_first_step: true
save_strategy: epoch
models:
  distilgpt2: {model: distilbert/distilgpt2}
  gpt2: {model: openai-community/gpt2}
  smollm2_135m: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
