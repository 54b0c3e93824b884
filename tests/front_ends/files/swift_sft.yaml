# 12 steps of two micro-batches.
model: tiny
model_type: llama
template: chatml
check_model: false  # Otherwise it contacts a hub.
use_hf: true
report_to: none
tuner_type: lora
torch_dtype: float32
use_cpu: true
output_dir: output
add_version: false
dataloader_num_workers: 0
include_num_input_tokens_seen: true
dataset: data/sft.json
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 12
logging_steps: 4
