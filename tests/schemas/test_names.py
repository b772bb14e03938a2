import pytest

from gangd_schemas.errors import GangdError, quoted, suggestion
from gangd_schemas.names import is_sender
from gangd_schemas.topics import Topics, last_level


@pytest.mark.parametrize(
    "name", ["admin", "ci_7", "gate-example.org", *(p + "n" * 63 for p in ("node-", "watch-"))]
)
def test_every_user_node_and_gate_can_have_a_sender(name):
    assert is_sender(name)


@pytest.mark.parametrize("name", ["", "a.b", "a/b", "+", "#", "-a", "node-", "watch-", "n" * 64])
def test_a_sender_that_is_unsafe_in_a_topic_is_not_one(name):
    assert not is_sender(name)


def test_a_dot_travels_as_a_tilde():
    topic = Topics("site/a").out("bind", "train.v2")
    assert topic == "site/a/out/bind/train~v2"
    assert last_level(topic) == "train.v2"


@pytest.mark.parametrize("prefix", ["", "a/#", "a/+/b", "/a", "a.b", "$SYS"])
def test_a_prefix_cannot_hold_wildcards(prefix):
    with pytest.raises(GangdError, match="is not a topic prefix"):
        Topics(prefix)


def test_a_quoted_value_is_short_and_safe_for_a_terminal():
    deep = []
    for _ in range(5000):
        deep = [deep]
    for value in ("\x1b[2J" * 1000, deep):
        assert len(quoted(value)) <= 80
        assert quoted(value).isprintable()


def test_only_a_near_word_is_suggested():
    assert suggestion("Alocate", ["allocate", "backfill"]) == "; did you mean 'allocate'?"
    assert suggestion("zebra", ["allocate", "backfill"]) == ""
