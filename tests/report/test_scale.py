from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from defeater.reporting.html.scale import Scale, thinned


@settings(derandomize=True)
@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False)))
def test_any_values_keep_their_order_on_an_axis_with_few_ticks(values):
    scale = Scale(values)
    places = [scale.share(value) for value in sorted(value for value in values if value is not None)]

    assert places == sorted(places) and all(0 <= place <= 1 for place in places)
    assert 0 in scale.ticks and 2 <= len(scale.ticks) <= 9


def test_thinning_keeps_both_ends_and_even_steps():
    kept = thinned(range(100_000))

    assert (len(kept), kept[0], kept[-1]) == (300, 0, 99_999)
    assert {b - a for a, b in pairwise(kept)} == {334, 335}
