# 8 steps, with the rewards of axolotl_plugin.py.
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
rl: grpo
datasets: [{path: data/grpo.json, ds_type: json, type: axolotl_plugin.as_prompts}]
trl:
  use_vllm: false
  beta: 0.04
  num_generations: 2
  max_completion_length: 12
  reward_funcs: [axolotl_plugin.brevity, axolotl_plugin.judge]
micro_batch_size: 4
gradient_accumulation_steps: 1
max_steps: 8
logging_steps: 1
save_strategy: "no"
