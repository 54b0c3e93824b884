"""Makes a tiny model and its prompts, and then becomes verl's own trainer."""

import os
import sys
from pathlib import Path

import pandas
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.stacks import require_offline
from tests.support import tiny

require_offline()
HERE, USER = Path.cwd(), Path(__file__).with_name("verl_user.py")

letters = ["<pad>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
by_byte = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_byte, pad_token="<pad>", eos_token="<end>")
tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
tokenizer.save_pretrained("model")
tiny.model(vocab_size=len(letters), tie_word_embeddings=True).save_pretrained("model")

rows = [
    {
        "data_source": "toy",
        "agent_name": "single_turn_agent" if index % 4 else "tool_agent",
        "prompt": [{"role": "user", "content": f"say {index}" if index % 4 else "look it up"}],
        "reward_model": {"style": "rule", "ground_truth": "1"},
        "extra_info": {"index": index},
    }
    for index in range(16)
]
pandas.DataFrame(rows).to_parquet("train.parquet")
pandas.DataFrame(rows[:2]).to_parquet("validation.parquet")

SETTINGS = {
    "ray_kwargs.ray_init": {
        "num_cpus": 16,
        "+num_gpus": 2,  # Only a count, which verl's placement groups ask for.
        "+address": "local",
        "+include_dashboard": False,
        "+object_store_memory": 200_000_000,
        "+_node_ip_address": "127.0.0.1",
        "+resources.TPU": 0,
    },
    "transfer_queue.backend.SimpleStorage": {"num_data_storage_units": 1},
    "algorithm": {"adv_estimator": "grpo"},
    "data": {
        "train_files": HERE / "train.parquet",
        "val_files": HERE / "validation.parquet",
        "train_batch_size": 4,
        "max_prompt_length": 64,
        "max_response_length": 128,
        "dataloader_num_workers": 0,
        "shuffle": False,
    },
    "actor_rollout_ref.model": {
        "path": HERE / "model",
        "use_remove_padding": False,
        "+override_config.attn_implementation": "sdpa",
    },
    "actor_rollout_ref.actor": {
        "strategy": "fsdp2",
        "use_kl_loss": True,
        "ppo_mini_batch_size": 2,
        "ppo_micro_batch_size_per_gpu": 2,
    },
    "actor_rollout_ref.ref": {"strategy": "fsdp2", "log_prob_micro_batch_size_per_gpu": 2},
    "actor_rollout_ref.rollout": {
        "name": "stand_in",
        "n": 2,
        "tensor_model_parallel_size": 2,
        "log_prob_micro_batch_size_per_gpu": 2,
        "agent.num_workers": 1,
        "multi_turn.function_tool_path": USER,
    },
    "reward": {"num_workers": 1, "custom_reward_function.path": USER, "custom_reward_function.name": "grade"},
    "trainer": {
        "device": "cpu",
        "n_gpus_per_node": 2,
        "logger": "console",
        "val_before_train": False,
        "total_training_steps": 4,
        "save_freq": 4,
        "test_freq": 4,
        "default_local_dir": HERE / "checkpoints",
    },
}
overrides = [
    f"{'+' * key.startswith('+')}{group}.{key.removeprefix('+')}={value}"
    for group, values in SETTINGS.items()
    for key, value in values.items()
]
variables = {
    "OTEL_TRAIN": "1",
    "VERL_USE_EXTERNAL_MODULES": "tests.stacks.verl_on_cpu",
    "ANSWERS": str(HERE / "answers.txt"),
    "TORCHDYNAMO_DISABLE": "1",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "300",
}
os.execve(sys.executable, [sys.executable, "-m", "verl.trainer.main_ppo", *overrides], os.environ | variables)
