"""The data transform and the rewards for axolotl. `judge` is slow."""

from tests.jobs import sleep


def as_prompts(config, *_, **__):
    def transform(row, tokenizer=None):
        return {"prompt": row["messages"]}

    return transform, {"remove_columns": ["messages"]}


def brevity(completions, **_):
    return [-len(turns[0]["content"]) / 100 for turns in completions]


def judge(completions, **_):
    sleep(0.4)
    return [float(index % 2) for index in range(len(completions))]
