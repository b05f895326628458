"""Groups gradients: small ones into buckets that share a collective, and all into waves."""

from collections.abc import Mapping

from kerasperf.distribute.exchange.exchange import Slot

Slots = Mapping[int, Slot]  # by each tensor's place in a list

# A tensor of this size travels alone: copying it into a bucket would cost more than it saves.
ALONE_BYTES = 256 * 2**10
BUCKET_BYTES = 4 * 2**20
LARGE_BYTES = 128 * 2**20  # where every tensor is copied anyway, and each collective is dear
WAVE_BYTES: float = 4 * 2**20
_MOST_WAVES = 12


def split_into_waves(slots: Slots) -> list[Slots]:
    """Parts of about equal size, from the last tensors, which a backward pass gives first.

    There is at least one part. The last holds what is left over, so that little waits for the end.
    """
    least = max(WAVE_BYTES, sum(slot.nbytes for slot in slots.values()) / _MOST_WAVES)
    waves: list[dict[int, Slot]] = [{}]
    filled = 0
    for place in sorted(slots, reverse=True):
        if filled >= least:
            waves.append({})
            filled = 0
        waves[-1][place] = slots[place]
        filled += slots[place].nbytes
    return [dict(sorted(wave.items())) for wave in waves]


def fill_buckets(slots: Slots, *, are_large: bool = False) -> list[list[int]]:
    """The places of the tensors in each flat bucket. A bucket holds one type."""
    alone, most = (LARGE_BYTES, LARGE_BYTES) if are_large else (ALONE_BYTES, BUCKET_BYTES)
    buckets: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    for place, slot in slots.items():
        if slot.nbytes >= alone:
            buckets.append([place])
            continue
        members = filling.get(slot.dtype)
        if members is None or sum(slots[p].nbytes for p in [*members, place]) > most:
            members = filling[slot.dtype] = []
            buckets.append(members)
        members.append(place)
    return buckets
