"""Regular expressions for ranges of integers. llguidance keeps bounds as doubles, which round past 2**53."""

import math

from engine.schemas.subschemas import SchemaError, Shape

MAX_DIGITS = 80


def integer_pattern(shape: Shape) -> str | None:
    """None if no integer lies within the shape's bounds."""
    lows = [math.ceil(shape["minimum"])] if "minimum" in shape else []
    lows += [math.floor(shape["exclusiveMinimum"]) + 1] if "exclusiveMinimum" in shape else []
    highs = [math.floor(shape["maximum"])] if "maximum" in shape else []
    highs += [math.ceil(shape["exclusiveMaximum"]) - 1] if "exclusiveMaximum" in shape else []
    largest = 10**MAX_DIGITS - 1
    low, high = max([*lows, -largest]), min([*highs, largest])
    if low > largest or high < -largest:
        raise SchemaError(f"its integers are too long; the limit is {MAX_DIGITS} digits")
    negative = [f"-{pattern}" for pattern in _naturals(max(1, -high), -low)]
    return "|".join(negative + _naturals(max(0, low), high)) or None


def _naturals(low: int, high: int) -> list[str]:
    """Splits the range into runs that are a prefix, a range of one digit, and any further digits."""
    patterns = []
    while low <= high:
        free = 0
        while low and low % 10 ** (free + 1) == 0 and low + 10 ** (free + 1) - 1 <= high:
            free += 1
        prefix, first = divmod(low // 10**free, 10)
        last = min(9, first + (high - low + 1) // 10**free - 1)
        patterns.append(f"{prefix or ''}[{first}-{last}][0-9]{{{free}}}")
        low += (last - first + 1) * 10**free
    return patterns
