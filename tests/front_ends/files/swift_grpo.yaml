# 8 steps, with the rewards of swift_plugin.py.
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
rlhf_type: grpo
dataset: data/grpo.json
external_plugins: swift_plugin.py
reward_funcs: [brevity, judge, remote]
reward_weights: [0.5, 2.0, 1.0]
use_vllm: false
beta: 0.04
per_device_train_batch_size: 4
gradient_accumulation_steps: 1
num_generations: 2
max_completion_length: 12
max_steps: 8
logging_steps: 1
