"""What `model.name` may be besides a plain folder of weights, and what is refused before a cluster starts."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from rollout.model.source import starting_folder
from storage.errors import InputError
from tests import tiny
from tests.families import FAMILIES
from tests.runs import table
from training.config.loading import load_config
from training.preflight import read_inputs

IDS = list(range(40, 60))


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", str(tmp_path / "cache"))


def adapt(net, folder, **options):
    torch.manual_seed(1)
    settings = {"r": 4, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False} | options
    net = peft.get_peft_model(net, peft.LoraConfig(**settings)).eval()
    net.save_pretrained(folder)
    return net


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "as_text", "beside", "options"),
    [
        ("Llama 3", False, False, {"use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("Qwen3", False, True, {"use_dora": True}),
        ("Qwen3.5", False, False, {}),
        ("Qwen3.5", True, False, {}),
        ("Gemma 3", False, True, {}),
    ],
)
def test_an_adapter_is_merged_into_its_base(name, as_text, beside, options, tmp_path):
    family = FAMILIES[name]
    base = family.save(tmp_path / "base")
    net = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32) if as_text else family.open(base)
    plain, adapted = tiny.logprobs(net, IDS), adapt(net, folder := base if beside else tmp_path / "adapter", **options)
    merged = starting_folder(str(folder))
    found = tiny.logprobs(AutoModelForCausalLM.from_pretrained(merged), IDS)
    assert (found - tiny.logprobs(adapted, IDS)).abs().max() < 1e-4 < 0.1 < (found - plain).abs().max()
    assert (starting_folder(str(folder)), (merged / "tokenizer.json").exists()) == (merged, True)
    edit(Path(folder, "adapter_config.json"), lora_alpha=3)
    assert starting_folder(str(folder)) != merged


def test_a_run_trains_from_the_merged_model(train, client, tiny_model, tmp_path):
    adapted = adapt(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "adapter")

    def use_cache(folder):
        from huggingface_hub.utils import _cache_assets

        before, _cache_assets.HF_ASSETS_CACHE = _cache_assets.HF_ASSETS_CACHE, folder
        return before

    before = client.run(use_cache, str(tmp_path / "cache"))
    try:
        run = train(f"model.name={tmp_path}/adapter", "run.steps=2")
    finally:
        client.run(use_cache, next(iter(before.values())))
    row = table(run.trajectories("min_version == 0")).iloc[0]
    expected = tiny.logprobs(adapted, row.token_ids).detach().numpy()[row.loss_mask[1:]]
    assert abs(expected - row.logprobs[row.loss_mask]).max() < 2e-4 > run.metrics().logprob_gap_max.max()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "/moved/away"}, "base_model_name_or_path.*there is no folder /moved/away"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path"),
        ({"target_modules": ["q_proj", "down_proj", "k_proj"]}, "cannot be merged.*missing adapter keys"),
        ({"r": 5}, "cannot be merged"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(changes, words, tiny_model, tmp_path):
    adapt(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "adapter")
    edit(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(InputError, match=words):
        starting_folder(str(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"quantization_config": {"quant_method": "mxfp4"}}, r"is quantised \(mxfp4\)"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"is quantised \(fp8\)"),
        ({"vocab_size": 260}, "tokenizer .* does not fit its model. 'llo' has the id 260"),
        ({"model_type": "t5", "is_encoder_decoder": True}, "is a t5, which is not a causal language model"),
    ],
)
def test_what_cannot_train_is_refused_before_any_worker_is_asked(changes, words, settings, tiny_model, tmp_path):
    edit(shutil.copytree(tiny_model, tmp_path / "model") / "config.json", **changes)
    with pytest.raises(InputError, match=words):
        read_inputs(load_config(None, *settings, f"model.name={tmp_path}/model"))


def test_a_token_beyond_the_model_is_allowed_only_if_nothing_writes_it(settings, tiny_model, tmp_path):
    tokenizer, model = tiny.tokenizer(), shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer.add_special_tokens({"pad_token": "<spare>"})
    tokenizer.save_pretrained(model)
    assert read_inputs(load_config(None, *settings, f"model.name={model}")).chat.tokenizer.pad_token_id == 262
    (model / "chat_template.jinja").write_text(f"<spare>{tiny.CHATML}")
    with pytest.raises(InputError, match="'<spare>' has the id 262"):
        read_inputs(load_config(None, *settings, f"model.name={model}"))


def test_the_manuals_way_to_dequantise(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensors = load_file(file := Path(FAMILIES["gpt-oss"].save("quantised"), "model.safetensors"))
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        # Each byte is two weights of 1, and each scale is a half.
        tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 126, dtype=torch.uint8)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, file, {"format": "pt"})
    edit(file.with_name("config.json"), quantization_config={"quant_method": "mxfp4"})
    manual = (Path(__file__).parents[3] / "docs/models.md").read_text()
    exec(re.search(r"(?s)```python\n(.*?dequantize.*?)```", manual)[1].replace("openai/gpt-oss-20b", "quantised"))
    read_inputs(load_config(None, *settings, "model.name=./gpt-oss-20b-bf16"))
    weights = FAMILIES["gpt-oss"].open("gpt-oss-20b-bf16").model.layers[0].mlp.experts.down_proj
    assert weights.unique().tolist() == [0.5]
