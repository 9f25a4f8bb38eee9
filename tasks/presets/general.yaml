description: Any module with any loss. The columns go to its forward by name.
learning_rate: 1e-3
output_dir: outputs/general
logging_steps: 10
logging_first_step: true
save_strategy: epoch
