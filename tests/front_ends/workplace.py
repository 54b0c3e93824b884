"""Makes a folder in which a front end can train with no network, and runs the front end's own command there."""

import json
import shutil
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from tests.support.processes import ROOT, missing, run

HERE = Path(__file__).parent
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# By default, axolotl sends telemetry and ms-swift asks a hub about the model. The configs have switches for that too.
OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "USE_HF"), 1),
    **dict.fromkeys(("DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK"), 1),
    "WANDB_MODE": "disabled",
    "TOKENIZERS_PARALLELISM": "false",
}
_LLAMA_FACTORY = "llamafactory", "llamafactory-cli", "train", "llamafactory.yaml"
_TUNE = "torchtune", "tune", "run", "full_finetune_single_device", "--config", "torchtune.yaml"
# Each has the name of its environment, and then the command line.
COMMANDS = {
    "LLaMA-Factory SFT": _LLAMA_FACTORY,
    "LLaMA-Factory DPO": (*_LLAMA_FACTORY, "stage=dpo", "dataset=dpo"),
    "ms-swift SFT": ("swift", "swift", "sft", "swift_sft.yaml"),
    "ms-swift GRPO": ("swift", "swift", "rlhf", "swift_grpo.yaml"),
    "axolotl SFT": ("axolotl", "axolotl", "train", "axolotl_sft.yaml"),
    "axolotl GRPO": ("axolotl", "axolotl", "train", "axolotl_grpo.yaml"),
    "torchtune": _TUNE,
    "torchtune in backward": (*_TUNE, "optimizer_in_bwd=True", "gradient_accumulation_steps=1"),
}


def prepare(folder, width=128):
    """Write the configs, the reward functions, `data/`, and a random Llama in `tiny/`."""
    shutil.copytree(HERE / "files", folder, dirs_exist_ok=True)
    rows = [(f"Take {n % 7} from {10 + n}.", f"That leaves {10 + n - n % 7}.", "No idea.") for n in range(64)]
    columns = {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"}
    files = {
        "sft": [{"instruction": question, "input": "", "output": right} for question, right, _ in rows],
        "dpo": [dict(zip(columns.values(), row, strict=True)) for row in rows],
        "grpo": [{"messages": [{"role": "user", "content": question}]} for question, *_ in rows],
        "dataset_info": {
            "sft": {"file_name": "sft.json"},
            "dpo": {"file_name": "dpo.json", "ranking": True, "columns": columns | {"query": None}},
        },
    }
    (folder / "data").mkdir()
    for name, content in files.items():
        (folder / f"data/{name}.json").write_text(json.dumps(content))
    recipe = (folder / "torchtune.yaml").read_text()
    recipe = recipe.replace("embed_dim: 128", f"embed_dim: {width}").replace("_dim: 256", f"_dim: {2 * width}")
    (folder / "torchtune.yaml").write_text(recipe)
    _save_model(folder / "tiny", [text for row in rows for text in row], width)


def _save_model(folder, texts, width):
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, vocab_size=300, special_tokens=SPECIAL, show_progress=False)
    ends = {"pad_token": SPECIAL[0], "eos_token": SPECIAL[2]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, chat_template=CHATML, **ends)
    tokenizer.save_pretrained(folder)
    pieces.save_model(str(folder))  # Torchtune reads these files.
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=300, tie_word_embeddings=True, **shape, **ids)).save_pretrained(folder)


def command(folder, front_end, program, *arguments, **variables):
    """Run a program of this front end's environment in the folder, traced."""
    programs = ROOT / f".venv-front-{front_end}/bin"
    if not (programs.parent / "ready").exists():
        missing(f"{front_end} is not installed: see docs/development.md")
    variables |= {"HF_DATASETS_CACHE": folder / "cache", "MODELSCOPE_CACHE": folder / "cache", "OTEL_TRAIN": 1}
    variables |= {"PATH": f"{programs}:/usr/bin:/bin", "PYTHONPATH": f"{folder}:{ROOT}:{ROOT / 'tests/site'}"}
    return run([programs / program, *arguments], folder, **OFFLINE, **variables)
