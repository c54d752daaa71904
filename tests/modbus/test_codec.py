"""Our bytes are pymodbus's and tmodbus's, and no bytes crash a framing."""

import struct
from importlib.util import find_spec

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pymodbus.framer import FramerAscii, FramerRTU, FramerSocket
from pymodbus.pdu import DefinePDU

from tests.modbus.units import MODES
from trio_commands.modbus import _functions as functions
from trio_commands.modbus._envelopes import Ascii, Rtu, Tcp
from trio_commands.modbus._structs import Layout

ENVELOPES = {"tcp": (Tcp, FramerSocket), "rtu": (Rtu, FramerRTU), "ascii": (Ascii, FramerAscii)}
needs_tmodbus = pytest.mark.skipif(not find_spec("tmodbus"), reason="needs Python 3.12")
addresses, words = st.integers(0, 65536 - 2000), st.integers(0, 65535)


@st.composite
def up_to(draw, most):
    """Some values, and often the most that the standard allows."""
    count = draw(st.integers(1, most) | st.just(most))
    return list(
        struct.unpack(f"{count}H", draw(st.randoms(use_true_random=True)).randbytes(2 * count))
    )


def bits(most):
    return up_to(most).map(lambda values: [value > 32767 for value in values])


def pymodbus_message(function, *, is_request, **fields):
    unit_and_message = DefinePDU.pdu_table[function](is_request, 1, **fields).to_bytes()
    return unit_and_message[1:]


@st.composite
def exchanges(draw):
    """Our question, pymodbus's request and reply, and tmodbus's class with its arguments."""
    at, a, b = draw(addresses), draw(words), draw(words)
    match function := draw(st.sampled_from([1, 2, 3, 4, 5, 6, 15, 16, 22, 23])):
        case 1 | 2:
            values, kind = draw(bits(2000)), ["ReadCoils", "ReadDiscreteInputs"][function - 1]
            ours = functions.read_bits("read", function, at, len(values))
            asked, told = {"count": len(values)}, {"bits": list(values)}
            arguments = at, len(values)
        case 3 | 4:
            values = draw(up_to(125))
            kind = ["ReadHoldingRegisters", "ReadInputRegisters"][function - 3]
            ours = functions.read_registers("read", function, at, len(values))
            asked, told, arguments = (
                {"count": len(values)},
                {"registers": values},
                (at, len(values)),
            )
        case 5:
            kind, arguments, values = "WriteSingleCoil", (at, a > b), None
            ours, asked, told = functions.write_coil(*arguments), *[{"bits": [a > b]}] * 2
        case 6:
            kind, arguments, values = "WriteSingleRegister", (at, a), None
            ours, asked, told = functions.write_register(*arguments), *[{"registers": [a]}] * 2
        case 15:
            kind, arguments, values = "WriteMultipleCoils", (at, new := draw(bits(1968))), None
            ours, asked, told = (
                functions.write_coils(*arguments),
                {"bits": new},
                {"count": len(new)},
            )
        case 16:
            kind, arguments, values = "WriteMultipleRegisters", (at, new := draw(up_to(123))), None
            ours, told = functions.write_registers(*arguments), {"count": len(new)}
            asked = told | {"registers": new}
        case 22:
            kind, arguments, values = "MaskWriteRegister", (at, a, b), None
            ours = functions.mask_write_register(*arguments)
            asked = told = {"and_mask": a, "or_mask": b}
        case 23:
            kind, values, new = "ReadWriteMultipleRegisters", draw(up_to(125)), draw(up_to(121))
            arguments = at, len(values), draw(addresses), new
            ours, told = functions.read_write_registers(*arguments), {"registers": values}
            asked = {"count": len(values), "write_address": arguments[2], "registers": new}
    request = pymodbus_message(function, is_request=True, address=at, **asked)
    reply = pymodbus_message(function, is_request=False, address=at, **told)
    return ours, request, reply, values, (f"{kind}PDU", arguments)


def decode(reply, count):
    return functions.bits_in(reply, count) if reply[0] <= 2 else functions.registers_in(reply)


@given(exchanges())
def test_messages_are_those_of_pymodbus(exchange):
    question, request, reply, values, _ = exchange
    assert question.message == request and len(request) <= 253
    assert question.fits(reply) and question.fits(bytes([request[0] | 0x80, 2]))
    assert not question.fits(reply[:-1]) and not question.fits(reply + b"\0")
    assert values is None or decode(reply, len(values)) == values


@needs_tmodbus
@given(exchanges(), st.integers(0, 6), st.integers(0, 255))
def test_tmodbus_sends_the_same_and_takes_whatever_we_take(exchange, place, mask):
    from tmodbus import pdu

    question, _, reply, values, (kind, arguments) = exchange
    theirs = getattr(pdu, kind)(*arguments)
    assert question.message == theirs.encode_request()
    changed = bytearray(reply)
    changed[place % len(reply)] ^= mask
    if question.fits(changed := bytes(changed)):
        decoded = theirs.decode_response(changed)
        assert values is None or decode(changed, len(values)) == decoded


@pytest.mark.parametrize("mode", MODES)
@given(exchanges(), st.integers(1, 255), st.integers(0, 600))
def test_frames_are_those_of_pymodbus_however_they_arrive(mode, exchange, unit, cut):
    question, request, reply, *_ = exchange
    ours, theirs = ENVELOPES[mode][0](), ENVELOPES[mode][1](False, None)
    frame = ours.wrap(unit, question.message)
    id = int.from_bytes(frame[:2])
    assert frame == theirs.intern_encode(bytes([unit]) + request, id)
    refusal = bytes([reply[0] | 0x80, 2])
    frames = [theirs.intern_encode(bytes([unit]) + each, id) for each in (reply, refusal)]
    decoder, data = ours.framing.decoder(), b"".join(frames)
    assert [*decoder.feed(data[:cut]), *decoder.feed(data[cut:])] == frames


@pytest.mark.parametrize("envelope", [Rtu, Ascii])
def test_no_frame_with_a_wrong_bit_gives_another_message(envelope):
    frame = envelope().wrap(1, bytes.fromhex("03 04 12ab 5678"))
    for place in range(8 * len(frame)):
        damaged = (int.from_bytes(frame) ^ 1 << place).to_bytes(len(frame))
        found = list(envelope().framing.decoder().feed(damaged))
        assert found == [] or (envelope is Ascii and found[0].upper() == frame)


@pytest.mark.parametrize("frame", [b":\r\n", b":00\r\n", b":01FF\r\n"])
def test_an_ascii_frame_with_a_right_sum_but_no_message_is_noise(frame):
    assert list(Ascii().framing.decoder().feed(frame)) == []


@pytest.mark.parametrize("mode", MODES)
@given(st.lists(st.binary() | st.sampled_from([b":", b"\r\n", b"00", b"\0\0\0", bytes(600)])))
def test_noise_raises_nothing_and_is_not_kept(mode, pieces):
    decoder = ENVELOPES[mode][0]().framing.decoder()
    for piece in pieces:
        list(decoder.feed(piece))
    assert len(decoder.pending) <= 513


@given(
    st.lists(st.sampled_from(["h", "2H", "i", "2I", "q", "Q", "4s", "BB"]), min_size=1, max_size=9),
    st.data(),
)
def test_little_word_order_reverses_each_number_by_itself(items, data):
    values, expected = [], b""
    for item in items:
        raw = data.draw(st.binary(min_size=(size := struct.calcsize(f">{item}")), max_size=size))
        values += struct.unpack(f">{item}", raw)
        width = max(2, struct.calcsize(f">{item[-1]}"))
        for start in range(0, size, width):
            expected += b"".join(raw[at : at + 2] for at in range(start, start + width, 2)[::-1])
    layout = Layout("".join(items), "little")
    assert layout.pack(tuple(values)) == expected and layout.unpack(expected) == tuple(values)


def test_a_number_in_mid_register_has_no_word_order():
    with pytest.raises(ValueError, match="mid-register"):
        Layout("BfB", "little")
