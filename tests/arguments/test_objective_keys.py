import pytest

from paddle_post.arguments import TASKS, load_settings, report_hints
from paddle_post.arguments.keys import KEYS
from paddle_post.arguments.loss_types import LOSS_TYPES, loss_mix
from paddle_post.common.errors import InputError


def settings_of(line):
    task, *argv = line.split()
    return load_settings([*argv, "--model_name_or_path", "some/model"], task)


@pytest.mark.parametrize(
    ("line", "mix"),
    [
        ("dpo --loss_type OR", {"orpo": 1}),
        ("dpo --loss_type sigmoid,sft --loss_weights 0.8,0.2", {"sigmoid": 0.8, "sft": 0.2}),
        ('dpo --loss_type ["ipo","hinge"] --loss_weights [0,2]', {"hinge": 2}),
    ],
)
def test_ways_to_write_a_mix(line, mix):
    assert loss_mix(settings_of(line).training) == mix


def test_aliases_resolve_by_task():
    assert settings_of("kto --beta 0.4").training.kto_beta == 0.4
    assert settings_of("rm --loss_type sequence-wise --regularization 0.01").training.regularization == 0.01


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dpo --loss_type sigmod", "Did you mean sigmoid"),
        ("dpo --loss_type ,", "is empty"),
        ("dpo --loss_type or,orpo", "orpo twice"),
        ("dpo --loss_type ipo,sft --loss_weights 1", "a weight to each"),
        ("dpo --loss_weights 0", "not all 0"),
        ("dpo --loss_type exo_pair", "Set dpo_label_smoothing"),
        ("dpo --loss_type ipo --list_loss plackett_luce", "list form of the sigmoid"),
        ("dpo --ld_alpha 0 --list_loss plackett_luce", "forms no pairs"),
        ("dpo --pref_loss_ratio 0", "leaves no loss"),
        ("dpo --ref_model_update_steps 0", "or -1 for never"),
        ("kto --desirable_weight 0 --undesirable_weight 0", "both 0"),
        ("rm --loss_type token-wise", "must be sequence-wise"),
        ("rm --regularization 0.1 --score_l2_reg 0.1", "one term"),
        ("rm --max_replies 1", "at least 2"),
        ("rm --beta 0.1", "not of rm"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(InputError, match=message):
        settings_of(line)


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("dpo --loss_type hinge --label_smoothing 0.1", "dpo_label_smoothing"),
        ("dpo --simpo_gamma 1", "simpo_gamma"),
        ("dpo --loss_type simpo,dpop --simpo_gamma 1 --dpop_lambda 2 --ref_model_update_steps 5", None),
        ("dpo --loss_type simpo --ref_model_name_or_path other", "ref_model_name_or_path"),
        ("rm --list_loss best_worst --max_replies 4", "max_replies"),
    ],
)
def test_keys_that_the_loss_does_not_read_are_reported(messages, line, idle):
    report_hints(settings_of(line))
    assert [message.split()[0] for message in messages] == ([idle] if idle else [])


def test_help_names_every_loss_and_the_loss_keys_are_training_keys():
    assert set(LOSS_TYPES) <= set(KEYS["dpo"]["dpo_loss_type"].help.replace(",", " ").replace(";", " ").split())
    assert {KEYS[task][key].group for task in KEYS for key in TASKS[task].loss_keys} == {"training"}
    assert "desirable_weight" in TASKS["kto"].loss_keys
