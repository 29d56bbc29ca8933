from hypothesis import given, strategies as st

from smolpack.machine.supervisor import logs
from smolpack.support.streams import Redactor, redact


def test_a_log_is_bounded_and_can_be_followed_as_it_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_LOG", 10)
    log = logs.Log(tmp_path, "output", [])
    pending = [b"%06d" % number for number in range(9)]

    def write_more():
        return pending and log.write(pending.pop(0)) is None

    whole = b"".join(pending)
    assert b"".join(logs.read_log(tmp_path, "output", write_more)) == whole
    assert b"".join(logs.read_log(tmp_path, "output", lambda: False)) == whole[-18:]


@given(st.lists(st.text("ab\n", min_size=1, max_size=5), max_size=3), st.lists(st.text("ab\nx")))
def test_no_secret_gets_through_however_the_stream_is_cut(secrets, pieces):
    redactor = Redactor(secrets)
    streamed = b"".join(redactor.feed(each.encode()) for each in pieces) + redactor.finish()
    assert streamed == redact("".join(pieces).encode(), secrets)
    assert not any(each.encode() in streamed for each in secrets)
    assert streamed.count(b"x") == "".join(pieces).count("x")


@given(st.lists(st.sampled_from([b"a", b"\n"])).map(b"".join), st.integers(1, 5))
def test_the_tail_is_the_last_lines(data, count):
    assert logs.last_lines(data, count) == b"".join(data.splitlines(keepends=True)[-count:])


def test_a_tail_reaches_into_the_older_file(tmp_path):
    (tmp_path / "output.old.log").write_bytes(b"1\n2\n3")
    (tmp_path / "output.log").write_bytes(b"4\n5\n")
    tails = [b"".join(logs.read_log(tmp_path, "output", bool, count)) for count in (0, 1, 3)]
    assert tails == [b"", b"5\n", b"2\n34\n5\n"]
