"""Real models and trainers, small enough to step in milliseconds."""

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["<pad>", "<end>", *"abcdefghijklmn"]
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": 1,
}
QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    made = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
    made.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    return made


def model(kind="llama", head=AutoModelForCausalLM, **shape):
    """Return a tiny model with eager attention and experts, the only ones that FlopCounterMode counts in full."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SHAPE | shape)
    config._attn_implementation = config._experts_implementation = "eager"
    return head.from_config(config)


def saved(folder, **shape):
    model(**shape).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def text(index, length):
    return " ".join(WORDS[2 + (index + at * 3) % 14] for at in range(length))


def prompts(count=64, length=None):
    return Dataset.from_list([{"prompt": text(i, length or 2 + i % 4)} for i in range(count)])


def texts(count=64, length=None):
    return Dataset.from_list([{"text": text(i, length or 4 + i % 9)} for i in range(count)])


def length(completion_ids, **_):
    return [float(len(ids)) for ids in completion_ids]


def grpo(folder, rewards=(length,), policy=None, kind=None, trainer=None, **options):
    import trl

    defaults = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 8}
    config = trl.GRPOConfig(str(folder / "output"), **QUIET | defaults | options)
    given = {"train_dataset": prompts(), "processing_class": tokenizer()} | (trainer or {})
    return (kind or trl.GRPOTrainer)(model() if policy is None else policy, list(rewards), config, **given)


def sft(folder, policy=None, kind=None, trainer=None, **options):
    import trl

    config = trl.SFTConfig(
        str(folder / "output"), **QUIET | {"max_steps": 2, "per_device_train_batch_size": 4} | options
    )
    given = {"train_dataset": texts(), "processing_class": tokenizer()} | (trainer or {})
    return (kind or trl.SFTTrainer)(model() if policy is None else policy, config, **given)


def fit_with_lightning(folder, **options):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).sum())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", log_every_n_steps=2, default_root_dir=folder, **quiet | {"max_steps": 6} | options
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(8, 2)))
