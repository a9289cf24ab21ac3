"""The state from which a program with random operators draws."""

# Two int32 words: a seed, and the number of calls so far.
SEED_NAME = "rng.seed"


def seed_words(seed: int, calls: int = 0) -> list[int]:
    """The two words, before they wrap to int32. The seed is folded to 32 bits."""
    return [(seed ^ seed >> 32) & 0xFFFFFFFF, calls]
