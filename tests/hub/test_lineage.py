"""The base that a card names, when one run starts from another's folder."""

import pytest
from huggingface_hub import ModelCard


@pytest.fixture
def card(hub, tiny, tmp_path):
    hub.push("org/base", tiny.model())

    def of_run(name, start, **changes):
        output = tiny.train(tmp_path / name, model_name_or_path=start, max_steps=1, **changes)
        written = ModelCard.load(output / "README.md")
        assert str(tmp_path) not in written.content
        return written

    return of_run


def test_an_adapter_that_goes_on_from_another_is_for_the_model_under_both(card):
    assert "began from" not in card("sft", "org/base", lora=True).text
    dpo = card("dpo", "sft", lora=True)
    assert dpo.data.base_model == "org/base"
    assert "A LoRA adapter for `org/base`," in dpo.text and "began from the adapter `sft`" in dpo.text


def test_a_local_model_is_traced_to_the_hub_but_stays_an_adapters_base(card, tmp_path):
    card("sft", "org/base")
    whole, adapter = card("whole", "sft"), card("adapter", "./whole", lora=True)
    assert (whole.data.base_model, adapter.data.base_model) == ("org/base", None)
    assert "adapter for the local model `whole`," in adapter.text and "`whole` was made from `org/base`" in adapter.text
    assert "began from" not in adapter.text
    (snapshot,) = tmp_path.glob("hub-cache/models--org--base/snapshots/*")
    assert card("cached", snapshot, lora=True).data.base_model == "org/base"
