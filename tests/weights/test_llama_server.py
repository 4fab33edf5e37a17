"""A tool-calling adapter, from training to a real `llama-server`, by the steps of the manual's page on serving."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import paddle_post as post
from tests.shared_data import smollm2
from tests.tiny import run

pytestmark = pytest.mark.thorough

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "The sky now.", "parameters": CITY}}]
CITIES, SKIES = ("Oslo", "Lima"), ("rain", "sun")


def program(name):
    return shutil.which(name) or pytest.skip(f"llama.cpp's {name} is not on PATH")


def conversation(city, sky):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}
    return [
        {"role": "user", "content": f"How is {city}?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": sky},
        {"role": "assistant", "content": f"Expect {sky}."},
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tiny model learns four conversations by heart. The converter knows only published tokenizers."""
    program("llama-server"), program("convert_hf_to_gguf.py")
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    folder, tokenizer = tmp_path_factory.mktemp("served"), AutoTokenizer.from_pretrained(smollm2())
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_key_value_heads=1, **sizes))
    model.lm_head.weight.data.normal_(std=0.4)  # large enough that an adapter can make the frozen head sure
    model.model.embed_tokens.weight.data.normal_(std=0.4)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    result = post.SFTTrainer(
        post.SFTModelArgument(model_name_or_path=folder / "base", lora=True, lora_rank=32),
        post.SFTDataArgument(cache_dir=folder / "cache"),
        post.SFTTrainingArguments(
            output_dir=folder / "adapter", global_batch_size=4, num_train_epochs=150, learning_rate=5e-3
        ),
        train_rows=[{"messages": conversation(city, sky), "tools": TOOLS} for city in CITIES for sky in SKIES],
    ).train()
    assert result["loss"] < 0.05
    return folder


def to_gguf(script, folder, *flags):
    output = folder.with_suffix(".gguf")
    done = run(sys.executable, program(script), folder, "--outfile", output, "--outtype", "f16", *flags)
    assert done.returncode == 0, done.stderr
    return output


@contextmanager
def served(log, *flags):
    import openai

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program("llama-server"), *flags, "--jinja", "--host", "127.0.0.1", "--port", port, "--threads", 1]
    direct = openai.DefaultHttpxClient(trust_env=False)  # not through a proxy
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, http_client=direct)
    with log.open("w") as file, subprocess.Popen(map(str, command), stdout=file, stderr=file) as server, client:
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    client.get("/health", cast_to=object)
                    break
                except openai.APIError:
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
            yield client
        finally:
            server.kill()


def assert_uses_the_tool(client, folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)

    def ask(messages, as_trained):
        options = {"model": "any", "tools": TOOLS, "temperature": 0, "max_tokens": 60}
        response = client.chat.completions.create(messages=messages, **options)
        ids = tokenizer.apply_chat_template(as_trained, tools=TOOLS, add_generation_prompt=True)["input_ids"]
        assert response.usage.prompt_tokens == len(ids)
        return response.choices[0]

    for city in CITIES:
        for sky in SKIES:
            turns = conversation(city, sky)
            first = ask(turns[:1], turns[:1])
            assert first.finish_reason == "tool_calls", first
            (call,) = first.message.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": city})
            result = {"role": "tool", "tool_call_id": call.id, "content": sky}
            second = ask([turns[0], first.message, result], turns[:3])
            assert (second.finish_reason, second.message.content) == ("stop", f"Expect {sky}.")


def test_the_merged_model_calls_a_tool_and_answers_from_its_result(trained):
    merged = post.merge_lora(trained / "adapter", trained / "merged")
    with served(trained / "merged.log", "--model", to_gguf("convert_hf_to_gguf.py", merged)) as client:
        assert_uses_the_tool(client, merged)


def test_so_does_the_adapter_beside_its_base(trained):
    base, adapter = trained / "base", trained / "adapter"
    flags = ["--lora", to_gguf("convert_lora_to_gguf.py", adapter, "--base", base)]
    flags += [
        "--model",
        to_gguf("convert_hf_to_gguf.py", base),
        "--chat-template-file",
        adapter / "chat_template.jinja",
    ]
    with served(trained / "adapter.log", *flags) as client:
        assert_uses_the_tool(client, adapter)
