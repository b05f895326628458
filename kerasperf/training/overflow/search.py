"""Finds where a batch in 16 bits parts from the same in 32, and the fewest layers that mend it.

Which layers those are cannot be read off the model. A value that one layer gives in float32 may
overflow again in the next, and arithmetic between layers takes the type of its operands. So sets of
layers are tried: one that grows around each fault until the step is sound, and is then thinned.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import keras

from kerasperf.backend.interface.steps import Batch
from kerasperf.backend.promotion import is_container, narrow_parts, parts_of, widened
from kerasperf.training.overflow.probe import Probe, predicts, probe
from kerasperf.training.overflow.values import LARGEST, SMALLEST, Point, Sighting, Values

_MOST_TRIALS = 64  # in thinning
_SAFE_NORM = 16.0  # of scaled gradients, as in the loss scale's rules
_HEADROOM = 64.0  # for the values within a layer, and for other batches
# Random draws differ between precisions, so only gross differences tell anything.
_COLLAPSE, _LEAST_SIZE, _LEAST_VALUE, _LOSS_GAP = 4.0, 8, 1e-4, 0.1
_REDRAWS = 8  # in all of which a collapse must recur, as stochastic depth makes one by chance
Parts = dict[int, keras.Layer]  # by `id`


@dataclasses.dataclass(frozen=True)
class Parting:
    """A place where the two precisions part.

    Attributes:
        culprit: The layer or operation whose arithmetic it is. None for the loss.
        narrow, wide: What was seen there in each.
        inputs: The same pair for what that layer has taken, if some of it has rounded to zero.
        through: For the loss, the layer whose output it cannot take in 16 bits.
    """

    culprit: Any
    narrow: Sighting
    wide: Values
    inputs: tuple[Values, Values] | None = None
    through: keras.Layer | None = None


class Search:
    """Probes one batch. The model is left as it was.

    Args:
        lowest_scale: The loss scale may fall this far for large gradients. From 1 it never rises.

    Attributes:
        wide: The probe with all layers in float32. Nothing else is done unless that is finite.
        narrow: The probe of the model as it is.
        partings: In the order of the step.
        cure: The parts that must compute in float32.
    """

    def __init__(self, model: keras.Model, batch: Batch, lowest_scale: float = 1.0) -> None:
        self._model, self._batch = model, batch
        self._parts = _by_id(narrow_parts(model))
        self._backward, self._scale, self._trials = True, 1.0, 0
        self._recurs: dict[Hashable, bool] = {}  # of each collapse that has been seen
        self.partings: list[Parting] = []
        self.cure: list[keras.Layer] = []
        self.narrow = self.wide = self._draw(self._parts, 0)
        if self.wide.error is not None:  # a derivative of the model's own may not pass the taps
            self._backward = False
            self.narrow = self.wide = self._draw(self._parts, 0)
        self._expected = {one.key: one.values for one in self.wide.sightings}
        if not (self._parts and self.wide.is_finite):
            return
        safe = _SAFE_NORM / max(self.wide.norm_at(Point.WEIGHT_GRADIENT), _SAFE_NORM)
        self._scale = max(_power_of_two(safe), lowest_scale)
        self.narrow = self._probe({})
        if self._is_sound(self.narrow):
            self.partings = self._harmless()
        else:
            self._mend()

    def usable_scale(self) -> float:
        """A loss scale with which the gradients fit the layers that stay in 16 bits."""
        if not self.wide.is_scaled:
            return math.inf
        narrow = self._parts.keys() - _by_id(self.cure).keys()
        backward = (one for one in self.wide.sightings if one.point.is_backward)
        largest = max((one.values.largest for one in backward if id(one.at) in narrow), default=0)
        return max(_power_of_two(LARGEST / _HEADROOM / max(largest, SMALLEST)), self._scale)

    def _draw(self, wide: Parts, draw: int) -> Probe:
        backward = self._backward and not draw
        with widened(wide.values()):
            return probe(self._model, self._batch, self._scale, backward=backward, draw=draw)

    def _probe(self, wide: Parts) -> Probe:
        """Also settles, for each collapse that is new, whether it is only that of one draw."""
        found = self._draw(wide, 0)
        left = new = self._collapses(found) - self._recurs.keys()
        for draw in range(1, _REDRAWS + 1):
            left = left and left & self._collapses(self._draw(wide, draw))
        self._recurs |= {key: key in left for key in new}
        return found

    @functools.cached_property
    def _spread(self) -> float:
        """How far random draws alone move the loss."""
        others = (self._draw(self._parts, draw) for draw in range(1, _REDRAWS + 1))
        losses = [one.norm_at(Point.LOSS) for one in (self.wide, *others)]
        return max(losses) - min(losses)

    # Telling the two apart

    def _parted(self, found: Probe) -> Iterator[Sighting]:
        for one in found.sightings:
            if (wide := self._expected.get(one.key)) is not None and (
                one.values.not_finite > wide.not_finite or self._has_collapsed(one, found)
            ):
                yield one

    def _has_collapsed(self, one: Sighting, found: Probe) -> bool:
        return self._recurs.get(one.key, False) and self._is_lost(one, found)

    def _collapses(self, found: Probe) -> set[Hashable]:
        return {one.key for one in found.sightings if self._is_lost(one, found)}

    def _is_lost(self, one: Sighting, found: Probe) -> bool:
        """As after a division by a variance that is infinite, or under too low a loss scale."""
        counts = one.point is Point.OUTPUT or (
            one.point is Point.WEIGHT_GRADIENT and found.scale < 1
        )
        wide = self._expected.get(one.key)
        if not counts or wide is None or one.values.not_finite:
            return False
        is_telling = wide.size >= _LEAST_SIZE and wide.largest > _LEAST_VALUE
        # Where only some rows collapse, there are more zeros than rounding or dropout explains.
        zeros = (one.values.zeros - wide.zeros) * (wide.smallest > SMALLEST)
        is_in_part = zeros > max(wide.size / 8, _COLLAPSE * math.sqrt(wide.size))
        return is_telling and (is_in_part or one.values.norm * _COLLAPSE < wide.norm)

    def _is_sound(self, found: Probe) -> bool:
        if not found.is_finite or any(self._has_collapsed(one, found) for one in found.sightings):
            return False
        loss, expected = found.norm_at(Point.LOSS), self.wide.norm_at(Point.LOSS)
        if math.isclose(loss, expected, rel_tol=_LOSS_GAP, abs_tol=_LOSS_GAP / 10):
            return True
        # Only beside a value that is out of range does a loss that differs prove anything.
        return next(self._parted(found), None) is None or abs(loss - expected) <= 2 * self._spread

    def _parting(self, found: Probe, first: Sighting) -> Parting:
        seen = found.sightings
        place = seen.index(first)
        # A model that casts an input out of range does so for the first layer that takes it.
        is_passed_on = first.point is Point.GIVEN and is_container(first.within)
        if is_passed_on and place + 1 < len(seen) and seen[place + 1].at is first.at:
            place, first = place + 1, seen[place + 1]
        while seen[place].point is Point.INPUT and place + 2 < len(seen):
            given = seen[place + 1]
            if not (given.point is Point.GIVEN and self._is_too_large(given)):
                break
            place, first = place + 2, seen[place + 2]
        culprit = culprit_of(self._model, first, seen[:place])
        taken = next(
            (s for s in reversed(seen[:place]) if s.point is Point.INPUT and s.at is culprit), None
        )
        wide = self._expected.get(taken.key) if taken else None
        underflows = taken and wide and taken.values.zeros > wide.zeros and wide.smallest < SMALLEST
        inputs = (taken.values, wide) if underflows and taken and wide else None
        return Parting(culprit, first, self._expected.get(first.key, first.values), inputs)

    def _is_too_large(self, one: Sighting) -> bool:
        wide = self._expected.get(one.key)
        return wide is not None and wide.largest > LARGEST

    def _harmless(self) -> list[Parting]:
        """An infinity that a later layer absorbs, as a softmax does that of a mask."""
        first = next((one for one in self._parted(self.narrow) if not one.point.is_backward), None)
        return [] if first is None else [self._parting(self.narrow, first)]

    # The cure

    def _mend(self) -> None:
        self._must_predict = predicts(self._model, self._batch)
        too_large = [
            one
            for one in self.wide.sightings
            if one.point in (Point.INPUT, Point.OUTPUT) and self._is_too_large(one)
        ]
        wide, partings = self._grown(self._among(one.at for one in too_large))
        # On JAX a step passes its inputs to the model uncast, but a plain call does not.
        takers = [one.at for one in too_large if one.point is Point.INPUT]
        needed = self._among(one for one in takers if one is self._model)
        culprits = self._among(one.culprit for one in partings)
        for group in (wide.keys() - culprits.keys(), wide.keys() & culprits.keys()):
            ordered = [key for key in self._order() if key in group and key not in needed]
            self._thin(wide, ordered)
        self.cure = [wide[key] for key in self._order() if key in wide]
        partings += self._sources(too_large, wide)
        left = {one.key for one in self._parted(self._probe(wide))}
        places = {one.key: place for place, one in enumerate(self.wide.sightings)}
        cured = [one for one in partings if one.narrow.key not in left]
        unique: dict[int, Parting] = {}
        for one in sorted(cured, key=lambda one: places.get(one.narrow.key, math.inf)):
            unique.setdefault(id(one.culprit), one)
        self.partings = [
            one if one.culprit is not None else dataclasses.replace(one, through=self._steepest())
            for one in unique.values()
        ]

    def _steepest(self) -> keras.Layer | None:
        """Of the cure, the last layer in whose output the loss is about as steep as in any."""
        layers = [part for part in self.cure if not is_container(part)]
        seen = [one for one in self.wide.sightings if one.point is Point.OUTPUT_GRADIENT]
        slopes = [
            max((one.values.largest for one in seen if one.at is part), default=math.inf)
            for part in layers
        ]
        steep = [part for part, s in zip(layers, slopes, strict=True) if 4 * s >= max(slopes)]
        return steep[-1] if steep else None

    def _grown(self, start: Parts) -> tuple[Parts, list[Parting]]:
        """Parts with which the step is sound, and the faults that were met on the way."""
        wide, found, reach = dict(start), self.narrow, 0
        partings: list[Parting] = []
        while True:
            first = next(self._parted(found), None) if found.error is None else None
            if first is not None:
                parting = self._parting(found, first)
                if all(parting.narrow.key != one.narrow.key for one in partings):
                    partings, reach = [*partings, parting], 0
            before = len(wide) if found is not self.narrow else 0
            while len(wide) <= before or (found is self.narrow and not reach):
                wide |= self._around(partings[-1], reach) if partings else self._parts
                reach = 2 * reach or 1
            if len(wide) == len(self._parts) or self._cures(wide, found := self._probe(wide)):
                return wide, partings

    def _around(self, parting: Parting, reach: int) -> Parts:
        """The culprit with what it holds, and that many parts on either side of the fault."""
        if reach > len(self.wide.sightings):
            return self._parts
        forward = [one for one in self.wide.sightings if not one.point.is_backward]
        at = parting.narrow
        here = next(
            (i for i, one in enumerate(forward) if one.key == at.key),
            next((i for i, one in enumerate(forward) if one.at is at.at), len(forward)),
        )
        near = [parting.culprit]
        for side in (forward[:here][::-1], forward[here:]):
            near += list(self._among(one.at for one in side).values())[:reach]
        holds = isinstance(parting.culprit, keras.Layer) and parting.culprit is not self._model
        return self._among([*near, *(parts_of(parting.culprit) if holds else ())])

    def _cures(self, wide: Parts, found: Probe) -> bool:
        if not self._is_sound(found):
            return False
        with widened(wide.values()):
            return not self._must_predict or predicts(self._model, self._batch)

    def _thin(self, wide: Parts, keys: list[int]) -> None:
        """Takes out of `wide` those that it does not need: all of them, or else by halves."""
        rest = {key: part for key, part in wide.items() if key not in keys}
        if not keys or self._trials >= _MOST_TRIALS:
            return
        self._trials += bool(rest)
        if rest and self._cures(rest, self._probe(rest)):
            for key in keys:
                del wide[key]
        elif len(keys) > 1:
            self._thin(wide, keys[len(keys) // 2 :])
            self._thin(wide, keys[: len(keys) // 2])

    def _sources(self, too_large: Sequence[Sighting], wide: Parts) -> Iterator[Parting]:
        """Further layers that make a value too large. An earlier fault has hidden them."""
        taking = {id(one.at) for one in too_large if one.point is Point.INPUT}
        holding = {id(one.within) for one in too_large}
        narrow = {one.key: one for one in self.narrow.sightings}
        for one in too_large:
            is_source = id(one.at) in wide and id(one.at) not in taking | holding
            if is_source and not is_container(one.at):
                yield Parting(one.at, narrow.get(one.key, one), one.values)

    def _order(self) -> list[int]:
        return list(self._among(one.at for one in self.wide.sightings) | self._parts)

    def _among(self, layers: Iterable[Any]) -> Parts:
        return {id(layer): layer for layer in layers if id(layer) in self._parts}


def culprit_of(model: keras.Model, first: Sighting, earlier: Sequence[Sighting]) -> Any:
    """Whose arithmetic has made what was `first` seen to be wrong. None for the loss."""
    has_own_code = first.within is not None and not is_container(first.within)
    if first.point is Point.LOSS:
        return None
    if first.point is Point.GIVEN:
        is_in_step = first.within is None and first.at is not model
        return first.within if has_own_code else model if is_in_step else first.at
    if first.point is not Point.OUTPUT_GRADIENT:
        return first.at
    later = [one for one in earlier if one.point is Point.INPUT_GRADIENT]
    if has_own_code:
        return first.within
    return later[-1].at if later else None  # whose gradient did not survive a cast


def _by_id(layers: Iterable[keras.Layer]) -> Parts:
    return {id(layer): layer for layer in layers}


def _power_of_two(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))
