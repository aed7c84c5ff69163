"""A tiny real model that calls a tool four times and then answers, in spellings that no client keeps.

Its head is set by hand so that each token all but decides the next. Its layers are random, so its logprobs still
depend on the whole context.
"""

import torch

from tests import tiny

# From its fifth reply on, the header of a reply ends differently.
TEMPLATE = (
    "{% set seen = namespace(replies=0) %}{% for m in messages %}<|im_start|>{{ m.role }}"
    "{{ '!' if m.role == 'assistant' and seen.replies >= 4 else '\\n' }}{{ m.content }}<|im_end|>\n"
    "{% set seen.replies = seen.replies + (m.role == 'assistant') %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '!' if seen.replies >= 4 else '\\n' }}{% endif %}"
)
THOUGHT, ANSWER, END = "<think>Hm.</think>Let me  see. ", "It is 3.  ", "<|im_end|>"
OPENING = '<tool_call> {"name":  "'
CALLS = ['add",  "arguments":{"a":1 ,"b":2}}</tool_call>  ', 'add","arguments" : { "b":1, "a":2 }}</tool_call>\n']
FOLLOWERS = {"\n": [THOUGHT, OPENING], THOUGHT: [OPENING], OPENING: CALLS, '"': CALLS, "!": [ANSWER, "Three. "]}
FOLLOWERS |= {text: [END] for text in (*CALLS, ANSWER, "Three. ")}


@torch.no_grad()
def save(folder):
    tokenizer = tiny.tokenizer(TEMPLATE)
    tokenizer.add_tokens([text for text in FOLLOWERS if len(text) > 1])
    net = tiny.model(vocab_size=len(tokenizer), tie_word_embeddings=False, max_position_embeddings=16384)
    embedding, head = net.get_input_embeddings().weight, net.get_output_embeddings().weight
    for axis, (text, followers) in enumerate(FOLLOWERS.items()):
        (token,) = tokenizer.encode(text)
        embedding[token, axis] = 60
        for follower in followers:
            head[tokenizer.encode(follower), axis] = 4
    net.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
