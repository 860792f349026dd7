import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncnorm.cli import LaunchError
from syncnorm.cli.hosts import Host, parse_list, place, read_file

NO_HOSTS = b"a;id|$(id)|node[1-4]|a b|a 4|a:2 slots=3|a:2 binding=core|a:0|a slots=two|fe80::1".split(b"|")


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        (tmp_path / "hosts").write_bytes(content)
        return read_file(tmp_path / "hosts")

    return write_and_read


@pytest.mark.parametrize(
    "content",
    [
        b"a:2\nb.example:1\n",
        b"a slots=2\nb.example slots=1",
        b"\xef\xbb\xbf# caf\xc3\xa9\r\n\r\n  a:2  # first\r\nb.example\tslots=1\r\n\r\n",
        b"# caf\xe9\ra : 2\rb.example SLOTS = 1\r",
        b"a\nb.example:1\nA\n",
        b"a cpu=2\nb.example count=1\n",
    ],
)
def test_every_spelling_reads_the_same(read, content):
    assert read(content) == [Host("a", 2), Host("b.example", 1)] == parse_list("a:2, b.example:1,")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"# nothing\n", "names no host"),
        (b"a\n-oProxyCommand=id\n", "line 2: '-oProxyCommand=id' is not one host"),
        *((line, "line 1: .* is not one host, as NAME") for line in NO_HOSTS),
        (b"me@a", "ssh/config"),
        (b"a slots=4 max_slots=2", "more slots than max_slots"),
        ("a:2\n".encode("utf-16"), "Save the file as UTF-8"),
    ],
)
def test_a_bad_file_names_its_fault(read, content, cause):
    with pytest.raises(LaunchError, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("hosts", "ranks", "expected"),
    [
        ("a,b", None, {"a": 8, "b": 8}),
        ("a:2,b", None, {"a": 2, "b": 8}),
        ("a,b", 5, {"a": 3, "b": 2}),
        ("a:4,b:4", 3, {"a": 3}),
        ("a:4,b:4", 6, {"a": 4, "b": 2}),
        ("a:1,b", 4, {"a": 1, "b": 3}),
        ("a:2,b:2", 8, {"a": 4, "b": 4}),
        ("a slots=1 max-slots=2,b:1", 6, {"a": 2, "b": 4}),
    ],
)
def test_placement(hosts, ranks, expected):
    assert place(parse_list(hosts), ranks, default_slots=8) == expected


@given(
    st.lists(st.tuples(st.integers(0, 4), st.none() | st.integers(4, 6)), min_size=1, max_size=5),
    st.integers(1, 40),
)
def test_every_rank_is_placed_within_the_limits(sizes, ranks):
    hosts = [Host(f"h{index}", slots or None, limit) for index, (slots, limit) in enumerate(sizes)]
    if sum(host.limit or ranks for host in hosts) < ranks:
        with pytest.raises(LaunchError, match="max_slots"):
            place(hosts, ranks, 1)
        return
    counts = place(hosts, ranks, 1)
    assert sum(counts.values()) == ranks
    assert all(counts.get(host.name, 0) <= (host.limit or ranks) for host in hosts)


@given(st.text("ab-:=, \t\n;$'`@1é\0", max_size=12))
def test_no_text_becomes_an_option_or_shell_syntax(text):
    try:
        hosts = parse_list(text)
    except LaunchError:
        return
    assert all(set(host.name) <= set("ab-1") and host.name[0] != "-" for host in hosts)
