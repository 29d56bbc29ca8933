import base64
import json
import string
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import given, strategies as st

from helpers.intercepted import VALUE, frame
from smolpack.network.interceptor.scrubbing import FrameScrubber, Scrubber, forms_of
from smolpack.network.refusals import RefusedError

VALUES = st.text(string.ascii_letters + '/+="<&', min_size=12, max_size=40).map(str.encode)
CUTS = st.lists(st.integers(0, 300))


def pieces(data, cuts):
    return [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]


def scrubbed(value, blocks):
    scrubber = Scrubber(forms_of(value))
    return b"".join(map(scrubber.feed, blocks)) + scrubber.feed(b"", is_last=True)


@given(VALUES, st.binary(max_size=9), st.binary(max_size=9), CUTS)
def test_every_form_is_masked_however_the_stream_is_cut(value, before, after, cuts):
    text = value.decode()
    for form in (text, quote(text, safe=""), json.dumps(text)[1:-1].replace("/", "\\/")):
        data = b"%s\0%s\0%s" % (before, form.encode(), after)
        assert scrubbed(value, pieces(data, cuts)) == b"%s\0%s\0%s" % (
            before,
            b"*" * len(form),
            after,
        )
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        one, other = (encode(before + each + after) for each in (value, bytes(len(value))))
        masked = scrubbed(value, pieces(one, cuts))
        assert all(byte in (ord("*"), blank) for byte, blank in zip(masked, other, strict=True))


@given(st.binary(max_size=300), CUTS)
def test_other_bytes_pass_unchanged(data, cuts):
    assert scrubbed(VALUE, pieces(data, cuts)) == data


def test_the_token_of_a_whole_header_is_masked_alone():
    assert scrubbed(b"Bearer " + VALUE, [VALUE]) == b"*" * len(VALUE)


def test_what_is_held_back_says_nothing_about_a_guess():
    right, wrong = (
        Scrubber(forms_of(VALUE)).feed(b"echo " + each) for each in (VALUE[:6], b"xx-999")
    )
    assert right == wrong == b"echo "
    assert Scrubber(forms_of(VALUE)).feed(b"data: sk-\n\n") == b"data: sk-\n\n"


@given(st.integers(0, 300), CUTS, CUTS)
def test_frames_keep_their_shape(padding, fragments, cuts):
    def frames(value):
        *first, last = pieces(b"." * padding + b" " + value + b" end", fragments)
        parts = [frame(each, 0, is_final=False) + frame(value, 9) for each in first]
        return b"".join([*parts, frame(last, 0)])

    scrubber = FrameScrubber(Scrubber(forms_of(VALUE)))
    assert b"".join(map(scrubber.feed, pieces(frames(VALUE), cuts))) == frames(b"*" * len(VALUE))


@pytest.mark.parametrize("start", [b"\xc1\1", b"\x81\x81", b"\x89\x7e"])
def test_a_frame_that_cannot_be_searched_is_refused(start):
    with pytest.raises(RefusedError):
        FrameScrubber(Scrubber(())).feed(start)
