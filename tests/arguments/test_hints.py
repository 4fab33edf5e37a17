import pytest

from paddle_post.arguments import report_hints


@pytest.mark.parametrize(
    ("flag", "idle_with", "working_with"),
    [
        ("--per_device_train_batch_size 2", "--global_batch_size 8", ""),
        ("--gradient_accumulation_steps 2", "--global_batch_size 8", ""),
        ("--buffer_size 9", "--global_batch_size 8", ""),
        ("--recompute_granularity core_attn", "", "--recompute"),
        ("--max_prompt_len 9", "", "--long_samples truncate"),
        ("--eval_steps 9", "", "--do_eval"),
        ("--eval_steps 9", "--evaluation_strategy epoch", "--evaluation_strategy steps"),
        ("--dev_dataset_path dev.jsonl", "", "--eval_on_start"),
        ("--warmup_ratio 0.1", "--warmup_steps 2", ""),
        ("--warmup_steps 2", "--lr_scheduler_type constant", "--lr_scheduler_type constant_with_warmup"),
        ("--min_lr 1e-7", "--lr_scheduler_type constant_with_warmup", "--lr_scheduler_type cosine"),
        ("--num_train_epochs 2", "--max_steps 5", ""),
        ("--max_steps 9", "--autotuner_benchmark", "--benchmark"),
        ("--save_steps 9", "--save_strategy epoch", ""),
        ("--save_steps 9", "--benchmark", ""),
        ("--save_total_limit 2", "--save_strategy no", "--save_strategy epoch"),
        ("--seed 1", "--shuffle false", ""),
        ("--learning_rate 1e-5", "--do_train false --do_eval", "--do_eval"),
    ],
)
def test_a_field_is_noted_only_when_it_is_idle(load, messages, flag, idle_with, working_with):
    report_hints(load(*flag.split(), *working_with.split()))
    assert messages == []
    report_hints(load(*flag.split(), *idle_with.split()))
    assert [line.partition(":")[0] for line in messages] == [f"{flag.split()[0][2:]} has no effect"]


@pytest.mark.parametrize("degree", ["1", "-1"])
def test_sharding_in_one_process_is_noted(load, messages, degree):
    report_hints(load("--sharding", "stage1", "--sharding_parallel_degree", degree))
    assert messages == ["sharding has no effect: there is only one rank to shard across."]
