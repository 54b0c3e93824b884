# 16 steps of two micro-batches. With `optimizer_in_bwd=True gradient_accumulation_steps=1`, there are 32 of one.
output_dir: output
model:
  _component_: torchtune.models.llama3_2.llama3_2
  vocab_size: 300
  embed_dim: 128
  intermediate_dim: 256
  num_layers: 2
  num_heads: 4
  num_kv_heads: 4
  max_seq_len: 256
tokenizer:
  _component_: torchtune.models.qwen2.qwen2_tokenizer
  path: tiny/vocab.json
  merges_file: tiny/merges.txt
  special_tokens_path: tiny/tokenizer.json
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  model_type: LLAMA3_2
  checkpoint_dir: tiny
  checkpoint_files: [model.safetensors]
  output_dir: ${output_dir}
dataset: {_component_: torchtune.datasets.alpaca_dataset, source: json, data_files: data/sft.json}
optimizer: {_component_: torch.optim.AdamW, lr: 0.0001}
loss: {_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}
metric_logger: {_component_: torchtune.training.metric_logging.StdoutLogger}
device: cpu
dtype: fp32
seed: 0
shuffle: true
epochs: 1
max_steps_per_epoch: null
batch_size: 2
gradient_accumulation_steps: 2
optimizer_in_bwd: false
enable_activation_checkpointing: false
compile: false
resume_from_checkpoint: false
