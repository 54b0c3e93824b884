"""vLLM alone, and under TRL. The argument names a function here."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.jobs import sleep
from tests.support import tiny


def alone():
    from vllm import LLM, SamplingParams

    options = {
        "max_model_len": 128,
        "max_num_seqs": 8,
        "kv_cache_memory_bytes": 64 << 20,
        "gpu_memory_utilization": 0.1,
    }
    llm = LLM("model", enforce_eager=True, dtype="float32", disable_log_stats=False, **options)
    sampling = SamplingParams(n=3, max_tokens=10, seed=1)
    requests = llm.generate(["a b c", "d e f g h"], sampling)
    seen = [(r.prompt_token_ids, len(o.token_ids), o.finish_reason) for r in requests for o in r.outputs]
    Path("seen.json").write_text(json.dumps(seen))
    llm.chat([{"role": "user", "content": "a b"}], sampling)
    llm.sleep(level=0)
    llm.wake_up()


def seen_lengths(completion_ids, **_):
    with open("seen.jsonl", "a") as file:
        print(sum(map(len, completion_ids)), file=file)
    return tiny.length(completion_ids)


def colocated():
    options = {"vllm_max_model_length": 128, "vllm_gpu_memory_utilization": 0.1}
    tiny.grpo(Path(), [seen_lengths], "model", use_vllm=True, vllm_mode="colocate", **options).train()


def served():
    from trl.generation.vllm_client import VLLMClient

    # Sending weights takes NCCL.
    VLLMClient.init_communicator = VLLMClient.update_named_params = lambda *_, **__: None
    options = {"vllm_mode": "server", "vllm_server_base_url": os.environ["SERVER"]}
    tiny.grpo(Path(), [seen_lengths], "model", use_vllm=True, **options).train()
    # This takes another route, whose requests leave from a thread pool.
    VLLMClient(os.environ["SERVER"]).chat([[{"role": "user", "content": "a b"}]], max_tokens=4)


def varlen_attention(queries, keys, values, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    """Stands in for flash attention."""
    pieces = []
    for n in range(len(cu_seqlens_q) - 1):
        q, span = queries[cu_seqlens_q[n] : cu_seqlens_q[n + 1]], slice(cu_seqlens_k[n], cu_seqlens_k[n + 1])
        visible = torch.ones(len(q), len(keys[span]), dtype=torch.bool).tril(len(keys[span]) - len(q))
        heads = (x.transpose(0, 1) for x in (q, keys[span], values[span]))
        pieces.append(
            torch.nn.functional.scaled_dot_product_attention(*heads, visible, scale=softmax_scale, enable_gqa=True)
        )
    return torch.cat(pieces, dim=1).transpose(0, 1)


def unhurried(completion_ids, **_):
    sleep(0.2)
    return tiny.length(completion_ids)


def asynchronous():
    import trl
    from datasets import Dataset
    from trl.trainer import async_grpo_trainer as module

    from tests.jobs.tool_loop import ToolLoop

    trl.AsyncGRPOTrainer.loop_cls = ToolLoop
    module.get_peak_flops_per_device = lambda *_: 1e12
    module._flash_attn = lambda: SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    module.WeightTransferClient.init_weight_transfer = lambda _: None  # With no NCCL group, it sends nothing.
    options = {"max_steps": 3, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8}
    options |= {"vllm_server_base_url": os.environ["SERVER"], "dtype": "float32", "max_concurrent_rollouts": 4}
    config = trl.AsyncGRPOConfig("output", token_budget=64, **tiny.QUIET, **options)
    data = Dataset.from_list([{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in tiny.prompts()])
    trl.AsyncGRPOTrainer("model", [unhurried], config, data, tiny.tokenizer()).train()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
