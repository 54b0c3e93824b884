# 12 steps of two micro-batches.
base_model: tiny
dataset_prepared_path: cache/axolotl
dataset_num_proc: 1
output_dir: output
sequence_len: 256
learning_rate: 0.0001
optimizer: adamw_torch
bf16: false
tf32: false
dataloader_num_workers: 0
datasets: [{path: data/sft.json, ds_type: json, type: alpaca}]
adapter: lora
lora_r: 8
lora_alpha: 16
lora_target_linear: true
lora_mlp_kernel: false
lora_qkv_kernel: false
lora_o_kernel: false
micro_batch_size: 2
gradient_accumulation_steps: 2
max_steps: 12
logging_steps: 4
save_steps: 12
