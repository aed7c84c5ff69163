"""Real chat templates, read from the installed trl package, and how each family's model writes a reply."""

import importlib.util
import json
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken

from rollout.chat.template import Chat
from tests import tiny


def deepseek(text):
    """With DeepSeek's own bars and underscores."""
    return text.replace("|", "\uff5c").replace("_", "\u2581")


@dataclass(frozen=True)
class Family:
    """`thought` and `call` are what its model samples. With no `call` it has no format, and is asked for Hermes's."""

    templates: str
    specials: str
    """Its special tokens. The first is the tokenizer's EOS."""
    end: str
    added: str = ""
    bos: str | None = None
    thought: str = ""
    answer: str = ""
    call: str | None = None
    call_end: str | None = None
    args: dict = field(default_factory=dict)


IM, IM_END = "<|endoftext|> <|im_start|> <|im_end|>", "<|im_end|>"
TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
FALLBACK = '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>'
HERMES = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
_XML_ARGUMENTS = "<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>"
XML = f"<tool_call>\n<function=add>\n{_XML_ARGUMENTS}\n</function>\n</tool_call>"
_GLM_ARGUMENTS = "<arg_key>a</arg_key>~<arg_value>1</arg_value>~<arg_key>b</arg_key>~<arg_value>2</arg_value>"
GLM = f"<tool_call>add~{_GLM_ARGUMENTS}~</tool_call>"
ARGUMENTS = json.dumps({"a": 1, "b": 2})
OPENED = "Hm.\n</think>\n\n"

_LLAMA = {
    "specials": "<|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|> <|python_tag|>",
    "end": "<|eot_id|>",
    "bos": "<|begin_of_text|>",
}
_QWEN = {"specials": IM, "end": IM_END, "added": TAGS}
_GEMMA4 = {
    "specials": '<eos> <|turn> <turn|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> '
    "<|tool_response> <tool_response|> <|think|>",
    "end": "<turn|>",
    "bos": "<bos>",
    "call": "<|tool_call>call:add{a:1,b:2}<tool_call|>",
    "call_end": "<|tool_response>",
}
_GLM = {
    "specials": "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
    "end": "<|user|>",
    "added": f"{TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
    "call_end": "<|observation|>",
}
_MISTRAL = {
    "specials": "</s> [INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] "
    "[TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
    "end": "</s>",
    "bos": "<s>",
}
_DEEPSEEK = {
    "specials": deepseek("<|end_of_sentence|>"),
    "end": deepseek("<|end_of_sentence|>"),
    "bos": deepseek("<|begin_of_sentence|>"),
    "added": deepseek(
        "<think> </think> <|User|> <|Assistant|> <|tool_calls_begin|> <|tool_calls_end|> <|tool_call_begin|> "
        "<|tool_call_end|> <|tool_sep|> <|tool_outputs_begin|> <|tool_outputs_end|> <|tool_output_begin|> "
        "<|tool_output_end|>"
    ),
}
_DEEPSEEK_CALL = deepseek("<|tool_calls_begin|><|tool_call_begin|>%s<|tool_call_end|><|tool_calls_end|>")
R1_CALL = _DEEPSEEK_CALL % deepseek(f"function<|tool_sep|>add\n```json\n{ARGUMENTS}\n```")
_DSML_ARGUMENT = '<|DSML| parameter name="%s" string="false">%d</|DSML| parameter>\n'
_DSML_ARGUMENTS = _DSML_ARGUMENT % ("a", 1) + _DSML_ARGUMENT % ("b", 2)
DSML = deepseek(f'<|DSML| calls>\n<|DSML| invoke name="add">\n{_DSML_ARGUMENTS}</|DSML| invoke>\n</|DSML| calls>')

FAMILIES = {
    "Llama 3": Family("llama3 llama3_1_v2", **_LLAMA),
    "Llama 3.1": Family("llama3_1 llama3_2", **_LLAMA, call=f'{{"name": "add", "parameters": {ARGUMENTS}}}'),
    "Qwen2.5": Family("qwen2_5 qwen2_5_v2 qwen2_5_base", **_QWEN, call=HERMES),
    "Qwen2.5-VL": Family("qwen2_5_vl", **_QWEN),
    "Qwen3": Family("qwen3 qwen3_v2", **_QWEN, thought=f"<think>\n{OPENED}", call=HERMES),
    "Qwen3 Thinking": Family("qwen3_thinking_2507", **_QWEN, thought=OPENED, call=HERMES),
    "Qwen3 Instruct and VL": Family("qwen3_instruct_2507 qwen3_instruct_2507_v2 qwen3_vl", **_QWEN, call=HERMES),
    "Qwen3-Coder": Family("qwen3_coder qwen3_coder_v2 qwen3_coder_next", **_QWEN, call=XML),
    "Qwen3.5": Family("qwen3_5_think qwen3_6 qwen3_6_v2 qwen3_8 qwen3_8_v2", **_QWEN, thought=OPENED, call=XML),
    "Qwen3.5 without thinking": Family("qwen3_5_nothink", **_QWEN, call=XML),
    "Nemotron 3": Family("nemotron_3_nano nemotron_3_super", **_QWEN, thought="Hm.\n</think>\n", call=XML + "\n"),
    "Nemotron 3 Ultra": Family(
        "nemotron_3_ultra nemotron_3_5_lightning", **_QWEN, thought="Hm.</think>", call=XML + "\n"
    ),
    "Gemma 2 and 3": Family("gemma gemma3", "<eos> <start_of_turn> <end_of_turn>", "<end_of_turn>", bos="<bos>"),
    "Gemma 4": Family(
        "gemma4 gemma4_v3 gemma4_v4 gemma4_v5 gemma4_v7 gemma4_v8 gemma4_v9 gemma4_v10",
        **_GEMMA4,
        thought="<|channel>thought\nHm.\n<channel|>",
        args={"enable_thinking": True},
    ),
    "Gemma 4 as first released": Family(
        "gemma4_v2 gemma4_v6",
        **_GEMMA4 | {"call_end": None},
        thought="<|channel>thought\nHm.\n<channel|>",
        args={"enable_thinking": True},
    ),
    "gpt-oss": Family(
        "gptoss",
        "<|endoftext|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
        "<|return|>",
        thought="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
        call=f" to=functions.add<|channel|>commentary json<|message|>{ARGUMENTS}",
        call_end="<|call|>",
    ),
    "GLM-4.5": Family("glm4moe", **_GLM, thought="\n<think>Hm.</think>\n", call=GLM.replace("~", "\n")),
    "GLM-4.7": Family("glm4_7 glm5 glm5_1 glm5_2 glm5_3", **_GLM, thought="Hm.</think>", call=GLM.replace("~", "")),
    "OLMo 3 Instruct": Family(
        "olmo3_instruct olmo3_instruct_v2 olmo3_instruct_v3",
        IM,
        IM_END,
        "<functions> </functions> <function_calls> </function_calls>",
        call="<function_calls>add(a=1, b=2)</function_calls>",
    ),
    "OLMo 3 Think": Family("olmo3_think olmo3_think_v2 olmo3_think_v3", IM, IM_END, thought="Hm.</think>"),
    "Phi-3 and Phi-4-mini": Family(
        "phi3 phi3_5 phi4_mini phi4_mini_reasoning",
        "<|endoftext|> <|system|> <|user|> <|assistant|> <|end|>",
        "<|end|>",
    ),
    "Phi-4": Family("phi4", f"{IM} <|im_sep|>", IM_END),
    "Mistral 7B": Family("mistral_v3 mistral mistral_v2", "</s>", "</s>", bos="<s>"),
    "Mistral": Family(
        "mistral_medium_3_5 mistral_medium_3_5_v2 mistral_large_4 mistral_large_4_v2",
        **_MISTRAL,
        thought="[THINK]Hm.[/THINK]",
        call=f"[TOOL_CALLS]add[ARGS]{ARGUMENTS}",
    ),
    "DeepSeek-R1 and its distils": Family("deepseek_r1_distill deepseekv3", **_DEEPSEEK, thought="Hm.\n</think>"),
    "DeepSeek-V3": Family("deepseekv3_v3", **_DEEPSEEK),
    "R1's distils as first released": Family("deepseek_r1_distill_v2", **_DEEPSEEK, thought="<think>Hm.</think>"),
    "DeepSeek-R1-0528": Family("deepseekv3_v2", **_DEEPSEEK, thought="<think>Hm.</think>", call=R1_CALL),
    "DeepSeek-V3-0324": Family("deepseekv3_v4", **_DEEPSEEK, call=R1_CALL),
    "DeepSeek-V3.1": Family(
        "deepseekv3_v5 deepseekv3_v6", **_DEEPSEEK, call=_DEEPSEEK_CALL % deepseek(f"add<|tool_sep|>{ARGUMENTS}")
    ),
    "DeepSeek-V4.1": Family(
        "deepseekv4_1_flash deepseekv4_1_flash_1017", **_DEEPSEEK, thought="Hm.</think>", call="\n\n" + DSML
    ),
}
BY_TEMPLATE = {name: family for family in FAMILIES.values() for name in family.templates.split()}


def template(name):
    if not (spec := importlib.util.find_spec("trl")):
        pytest.skip("trl, which has the templates, is not installed")
    return (Path(spec.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def chat_of(name, **args):
    """Its only stop token is the tokenizer's EOS, so the template has to give the others."""
    family, tokenizer = BY_TEMPLATE[name], tiny.tokenizer(template(name))
    eos, *others = family.specials.split()
    tokenizer.add_special_tokens({"eos_token": eos, "extra_special_tokens": others})
    if family.bos:
        tokenizer.add_special_tokens({"bos_token": family.bos})
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in family.added.split()])
    return Chat(tokenizer, frozenset({tokenizer.eos_token_id}), 20_000, family.args | args)
