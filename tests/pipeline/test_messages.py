"""Decoding and validation of messages on the app's events, items and users topics."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ripieno.errors import UserError
from ripieno.pipeline.blocks import codec
from ripieno.pipeline.blocks.entries import (
    AliasUser,
    ForgetUser,
    InputEvent,
    ItemUpdate,
    SkippedInput,
    UserUpdate,
)
from ripieno.pipeline.blocks.packing import pack_entries
from ripieno.pipeline.input.messages import (
    InvalidMessageError,
    build_decoders,
    decode_event,
    decode_item,
    decode_user,
)
from ripieno.settings import Settings
from ripieno_common.protocol.user_kinds import ACCOUNT_USER, LATE_USER

RECORD_TIME_MS = 1_800_000_000_000
EVENT_TIME_MS = 956_703_954_000
DAY_MS = 86_400_000


def encode_message(message):
    return message if message is None or isinstance(message, bytes) else json.dumps(message).encode()


def make_event(**overrides):
    return {"user": "42", "item": "593", "ts": EVENT_TIME_MS} | overrides


def make_nested_message(depth):
    return b'{"user":1,"item":2,"more":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"


@pytest.mark.parametrize(
    "message",
    [
        make_event(),
        make_event(user=42, item=593.0),
        make_event(type="", id=None, context={"page": ["a"]}),
        *(
            make_event(ts=ts)
            for ts in (
                EVENT_TIME_MS // 1000,
                EVENT_TIME_MS / 1000,
                float(EVENT_TIME_MS),
                str(EVENT_TIME_MS),
                "956703954.0",
            )
        ),
        *(
            make_event(ts=ts)
            for ts in ("2000-04-25T23:05:54Z", "2000-04-26T01:05:54+02:00", "2000-04-25 23:05:54")
        ),
        b"\xef\xbb\xbf" + encode_message(make_event()),
    ],
)
def test_equivalent_event_encodings(message):
    assert decode_event(None, encode_message(message), RECORD_TIME_MS) == [
        InputEvent("42", "593", EVENT_TIME_MS, user_kind=LATE_USER)
    ]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            make_event(type="view", id=7),
            InputEvent("42", "593", EVENT_TIME_MS, "view", "7", user_kind=LATE_USER),
        ),
        (make_event(user_kind="account"), InputEvent("42", "593", EVENT_TIME_MS, user_kind=ACCOUNT_USER)),
        (make_event(user_kind=[]), InputEvent("42", "593", EVENT_TIME_MS, user_kind=LATE_USER)),
        ({"user": "007", "item": -(2**63)}, InputEvent("007", str(-(2**63)), RECORD_TIME_MS)),
        (make_event(ts=RECORD_TIME_MS + DAY_MS, item="é" * 512), InputEvent("42", "é" * 512, RECORD_TIME_MS)),
        (make_event(ts=0), InputEvent("42", "593", 0, user_kind=LATE_USER)),
        (make_nested_message(32), InputEvent("1", "2", RECORD_TIME_MS)),
        ({"user": 42, "type": "forget", "ts": "whenever"}, ForgetUser("42", RECORD_TIME_MS)),
        (make_event(type=" Forget"), ForgetUser("42", RECORD_TIME_MS, EVENT_TIME_MS)),
        ({"user": "undefined", "type": "forget"}, ForgetUser("undefined", RECORD_TIME_MS)),
        (make_event(ts=RECORD_TIME_MS + 60_000), InputEvent("42", "593", RECORD_TIME_MS + 60_000)),
        ({"user": 42, "type": "alias", "previous": "anon-7"}, AliasUser("42", "anon-7", RECORD_TIME_MS)),
        ({"user": 42, "type": "alias", "previous": "42"}, SkippedInput("filter")),
    ],
)
def test_valid_events_are_decoded(message, expected):
    assert decode_event(b"ignored", encode_message(message), RECORD_TIME_MS) == [expected]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (None, "null"),
        *((data, "not JSON") for data in (b"", b'{"user":', b'{"user":"\xff"}', b"[" + b"9" * 5000 + b"]")),
        (b"\0\0\0\0\1avro", "Schema Registry"),
        ([make_event()], "not a JSON object"),
        (make_event(ts=float("nan")), "not JSON"),
        (make_event(user="\ud800"), "not JSON"),
        ({"item": 1}, "user is missing"),
        (make_event(item=" "), "item is missing"),
        (make_event(type="alias"), "previous is missing"),
        *(
            (make_event(item=placeholder), "item is a placeholder")
            for placeholder in ("undefined", " NULL", "[object Object]")
        ),
        (make_event(user="(not set)"), "user is a placeholder"),
        (make_event(type="ALIAS", previous="null"), "previous is a placeholder"),
        *((make_event(user=user), "user must be a string") for user in (True, 1.5, 2.0**53, [1], {})),
        *(
            (make_event(**{field: "x" * 513}), f"{field} is over 512")
            for field in ("user", "item", "type", "id")
        ),
        *(
            (make_event(ts=ts), "before 1970")
            for ts in (-0.001, -1e308, "1969-12-31", "0001-01-01T00:00+23:00")
        ),
        *(
            (make_event(ts=ts), "future")
            for ts in (RECORD_TIME_MS + DAY_MS + 1, EVENT_TIME_MS * 1000, 1e308, 10**400, "9999-12-31")
        ),
        *((make_event(ts=ts), "ts is not") for ts in (True, "yesterday", [1], "NaN")),
        (make_event(padding="x" * 262_144), "over 262144 bytes"),
        (make_nested_message(33), "nested"),
        (make_nested_message(100_000), "nested"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_event_is_rejected_with_reason(message, reason):
    with pytest.raises(InvalidMessageError, match=reason):
        decode_event(None, encode_message(message), RECORD_TIME_MS)


@pytest.mark.parametrize(
    ("decode", "message", "expected"),
    [
        (decode_item, {}, ItemUpdate("k")),
        (decode_item, None, ItemUpdate("k", available=False)),
        (decode_item, b"null", ItemUpdate("k", available=False)),
        (decode_item, {"title": 1984, "categories": "Drama"}, ItemUpdate("k", "1984", ("Drama",))),
        (
            decode_item,
            {"categories": ["a", 7, "a", None], "available": False, "expires": "2100-01-01"},
            ItemUpdate("k", None, ("a", "7"), False, 4_102_444_800_000),
        ),
        (decode_user, None, UserUpdate("k", {}, RECORD_TIME_MS)),
        (
            decode_user,
            {"user": "k", "age": 31, "zip": "02139", "member": True, "job": None},
            UserUpdate("k", {"age": 31.0, "zip": "02139", "member": "true"}, RECORD_TIME_MS),
        ),
    ],
)
def test_item_and_user_messages_are_decoded(decode, message, expected):
    assert decode(b"k", encode_message(message), RECORD_TIME_MS) == [expected]


@pytest.mark.parametrize(
    ("decode", "key", "message", "reason"),
    [
        (decode_item, None, {}, "key is missing"),
        (decode_item, b"undefined", {}, "key is a placeholder"),
        (decode_item, b"\xff", {}, "key is not UTF-8"),
        (decode_user, (42).to_bytes(4), {}, "key is binary"),
        (decode_item, b"k", {"available": "no"}, "true or false"),
        (decode_item, b"k", {"title": "x" * 2049}, "title is over"),
        (decode_item, b"k", {"categories": list(range(257))}, "over 256 categories"),
        (decode_item, b"k", {"expires": "soon"}, "expires is not"),
        (decode_user, b"k", {"address": {"town": "Porto"}}, "flat"),
        (decode_user, b"k", {"age": 1e300}, "magnitude is over"),
        (decode_user, b"k", dict.fromkeys(range(257), 1), "over 256 attributes"),
    ],
)
def test_invalid_metadata_is_rejected_with_reason(decode, key, message, reason):
    with pytest.raises(InvalidMessageError, match=reason):
        decode(key, encode_message(message), RECORD_TIME_MS)


@pytest.mark.parametrize("field", [{"parent": [1]}, {"attributes": {"size": {"eu": 42}}}, {"embedding": "x"}])
def test_withdrawal_applies_despite_malformed_metadata(field):
    with pytest.raises(InvalidMessageError):
        decode_item(b"k", encode_message(field), RECORD_TIME_MS)
    withdrawal = decode_item(b"k", encode_message(field | {"available": False}), RECORD_TIME_MS)
    assert withdrawal == [ItemUpdate("k", available=False)]


def test_duplicate_input_topic_is_rejected():
    with pytest.raises(UserError, match="learned twice"):
        build_decoders(Settings(inputs=[{"topic": "ripieno.events"}]))


FIELD_NAMES = st.sampled_from(
    ["user", "item", "ts", "type", "id", "previous", "categories", "expires", "available"]
)
SCALARS = (
    st.sampled_from(
        [
            None,
            True,
            "1",
            "",
            " ",
            "Forget",
            "alias",
            "Null",
            EVENT_TIME_MS,
            RECORD_TIME_MS + DAY_MS,
            RECORD_TIME_MS + 2 * DAY_MS,
            "2024-01-31",
            '{"item":1}',
            "[",
        ]
    )
    | st.integers()
    | st.floats()
    | st.text(st.characters(), max_size=3)
)
VALUES = SCALARS | st.lists(SCALARS | st.dictionaries(FIELD_NAMES, SCALARS, max_size=2), max_size=3)
OBJECTS = st.dictionaries(FIELD_NAMES, VALUES, max_size=3).map(lambda overrides: make_event(**overrides))
MAPPED_SETTINGS = Settings(
    inputs=[{"topic": "shop", "item": ["item[].item", "item[]"], "id": "id", "unless": {"expires": 1}}]
)


def decode_or_get_reason(decode, key, value, record_ms=RECORD_TIME_MS):
    try:
        return decode(key, value, record_ms)
    except InvalidMessageError as error:
        return error.reason


@st.composite
def corrupted_messages(draw):
    data = encode_message(draw(OBJECTS))
    offset = draw(st.integers(0, len(data)))
    return data[:offset] + draw(st.binary(max_size=2)) + data[offset + draw(st.integers(0, 2)) :]


@settings(max_examples=500)
@given(
    st.just(b"k") | st.none() | st.binary(max_size=3),
    OBJECTS.map(encode_message) | corrupted_messages(),
    st.integers(-1, 2**63 - 1),
)
def test_any_message_is_rejected_or_fits_in_a_block(key, value, record_ms):
    for decode in build_decoders(MAPPED_SETTINGS).values():
        result = decode_or_get_reason(decode, key, value, record_ms)
        assert result
        if isinstance(result, str):
            assert result.isascii()
        else:
            data = codec.encode_block(codec.Block(0, pack_entries(result, MAPPED_SETTINGS.events)))
            assert codec.encode_block(codec.decode_block(data)) == data


@settings(max_examples=300)
@given(OBJECTS)
def test_fast_path_matches_general_path(message):
    general_result = decode_or_get_reason(decode_event, None, encode_message(message | {"unknown": 0}))
    assert decode_or_get_reason(
        decode_event, None, encode_message(message)
    ) == general_result or general_result.startswith("not JSON")
