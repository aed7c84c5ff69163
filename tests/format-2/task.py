from PIL import Image


def prompts():
    return [{"prompt": f"Count to {n}.", "image": Image.new("RGB", (8, 8), (50 * n, 0, 0))} for n in range(5)]


def demonstrations():
    return [row | {"completion": "1, 2"} for row in prompts()]


def score(completion_ids):
    return sum(completion_ids) % 97 / 64
