"""Seeded damage, and the time that bad input may take."""

import contextlib
import copy
import os
import time

SCALE = int(os.environ.get("FUZZ_SCALE", "1"))
MOST_SECONDS = 2
ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    1,
    3,
    0.5,
    1e300,
    2**31,
    2**63,
    10**30,
    "",
    "x",
    "(",
    "\ud800",
    "\0",
    [],
    [[]],
    {},
]
ODD_VALUES += [[None], [0], ["x"], [{}], {"type": "x"}, {"x": None}, "re:(", "x" * 5000]


def places_in(value):
    """Each container of a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places_in(value[key])


def damaged(value, rng):
    """A copy in which one or two values are odd, missing or taken from elsewhere, and what was done."""
    value, done = copy.deepcopy(value), []
    for _ in range(rng.choice([1, 1, 2])):
        if not (places := list(places_in(value))):
            break
        (holder, key), (source, other) = rng.choice(places), rng.choice(places)
        if rng.random() < 0.2:
            del holder[key]
            done.append(f"no {key}")
        else:
            holder[key] = copy.deepcopy(source[other] if rng.random() < 0.25 else rng.choice(ODD_VALUES))
            done.append(f"{key}={holder[key]!a:.80}")
    return value, done


@contextlib.contextmanager
def quickly(what):
    """In this process's CPU time, which a busy machine does not stretch."""
    start = time.process_time()
    yield
    assert time.process_time() - start < MOST_SECONDS, what
