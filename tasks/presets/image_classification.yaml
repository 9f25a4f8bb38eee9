description: A class for each image, from a folder with a subfolder for each class.
model_name: resnet50
learning_rate: 3e-4
per_device_train_batch_size: 16
output_dir: outputs/image_classification
logging_steps: 10
logging_first_step: true
save_strategy: epoch
models:
  resnet50: {model: microsoft/resnet-50}
