"""Judging tokens by a grammar in the way that a worker does."""


def count_allowed(constraint, tokens):
    """Count how many of the tokens a worker could sample in turn. The constraint does not advance.

    Where a grammar forces the text, its mask allows only the usual tokenisation of that text.
    """
    fork = constraint.fork()
    for count, token in enumerate(tokens):
        mask = fork.allowed_mask()
        if not mask[token // 8] >> token % 8 & 1:
            return count
        fork.accept(token)
    return len(tokens)


def allows_tokens(constraint, tokens):
    return count_allowed(constraint, tokens) == len(tokens)
