"""Groups sequences for code that needs them padded to one length."""


def similar_lengths(lengths: list[int], padding: float) -> list[list[int]]:
    """Their indices, longest first. A group's padding is at most that share of its tokens."""
    groups: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tokens += lengths[index]
        if groups and lengths[groups[-1][0]] * (len(groups[-1]) + 1) <= (1 + padding) * tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
            tokens = lengths[index]
    return groups
