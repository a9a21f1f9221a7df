"""The counter-based noise that every back end's sampler computes.

With 32-bit wrapping arithmetic, and `low` and `high` the halves of a request's noise key:

    mix(x):  x ^= x >> 16;  x *= MIX_1;  x ^= x >> 15;  x *= MIX_2;  x ^= x >> 16
    first  = mix(low ^ mix(position + POSITION_OFFSET))
    second = mix(high + first)
    bits   = mix(mix(token ^ first) + second)
    u      = min((bits + 0.5) / 2**32, LARGEST_UNIFORM)
    noise  = -log(-log1p(-u))

Large noise decides whether a rare token wins, so it comes from u near 0, where float32 is finest.
Changing any of this changes the text that users' seeds give.
"""

MIX_1 = 0x7FEB352D
MIX_2 = 0x846CA68B
POSITION_OFFSET = 0x9E3779B9
LARGEST_UNIFORM = 1 - 2**-24
