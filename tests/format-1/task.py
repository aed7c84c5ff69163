def prompts():
    return [{"prompt": f"Count to {number}."} for number in range(5)]


def score(completion_ids):
    return sum(completion_ids) % 97 / 64
