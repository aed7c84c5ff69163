"""An advantage and a loss of your own."""

from statistics import median


def above_median(rewards):
    """Gets the rewards of one prompt's episodes. Unlike the mean, the median is not moved by one lucky episode."""
    return [reward - median(rewards) for reward in rewards]


def uncertain_tokens(tokens):
    """The policy gradient, on only the tokens whose entropy is at least their sequence's mean.

    Each tensor has one value for each sampled token. Rollbook weights and averages what this returns.
    """
    entropy = tokens.entropy.detach()
    uncertain = entropy >= tokens.sequence_mean(entropy)
    return -tokens.advantages * tokens.logprobs * uncertain
