from contextlib import suppress

import pytest
import trio

import modem as example
from modem import ModemError, open_modem
from simulators.at_modem import FactoryModem, Message, lines, received
from tests.examples.helpers import check_answers, for_any_run_of
from trio_commands import CommandError
from trio_commands.testing import Delay, Disconnect, Drop, Noise, cancel_everywhere, faults

SIGNAL = [b"+CSQ: 21,0"]


@pytest.fixture
def hardware():
    return FactoryModem()


async def test_the_demo(capsys):
    await example.main()
    assert capsys.readouterr().out.splitlines() == [
        "signal: [b'+CSQ: 21,0']",
        "registration: [b'+CREG: 0,1']",
        "sent message 1",
        "the answer: OK",
        "dialled: BUSY",
        """unsolicited: [b'RING', b'+CMTI: "SM",3']""",
    ]


async def test_it_is_set_up_from_the_factory_from_an_earlier_program_and_after_a_reboot(hardware):
    async with open_modem(hardware.wire.connect) as modem:
        await modem.send_sms("1", "first")
    async with open_modem(hardware.wire.connect) as modem:
        await modem.send_sms("1", "second")
        hardware.reboot()
        await trio.sleep(1)
        await modem.send_sms("1", "third")
    assert hardware.sent == [b"first", b"second", b"third"]


@pytest.mark.parametrize(
    "result", ["ERROR", "BUSY", "NO CARRIER", "NO ANSWER", "NO DIALTONE", "+CME ERROR: 30"]
)
async def test_each_failure_ends_a_dial(hardware, result):
    hardware.dial_result = result.encode()
    async with open_modem(hardware.wire.connect) as modem:
        with pytest.raises(ModemError) as caught:
            await modem.command(b"ATD1")
        assert str(caught.value) == result
        assert await modem.command(b"AT+CSQ") == SIGNAL


@pytest.mark.parametrize("command", [b"atd1;", b"AT D 1", b"ATE0D+1", b"AT+CREG?;D1"])
async def test_a_dial_is_known_however_it_is_spelt(hardware, command):
    async with open_modem(hardware.wire.connect) as modem:
        with pytest.raises(ModemError, match="BUSY"):
            await modem.command(command)


@pytest.mark.parametrize(
    ("command", "reply"),
    [
        (b"at+creg?", [b"+CREG: 0,1"]),
        (b"AT +CREG ?", [b"+CREG: 0,1"]),
        (b"ATE0+CREG?", [b"+CREG: 0,1"]),
        (b"AT+CSQ;+CREG?", [*SIGNAL, b"+CREG: 0,1"]),
        (b"AT+CPIN?;+CREG?", [b"+CPIN: READY", b"+CREG: 0,1"]),
        (b"AT&D2", []),
    ],
)
async def test_a_command_gets_its_own_lines_and_no_event(hardware, command, reply):
    async with open_modem(hardware.wire.connect) as modem:
        hardware.wire.inject(Noise(lines(b"NO CARRIER", b"+CGREG: 1")))
        assert await modem.command(command) == reply


async def test_a_sim_that_wants_its_pin_can_be_given_it():
    hardware = FactoryModem(pin=b"1234")
    async with open_modem(hardware.wire.connect) as modem:
        assert await modem.command(b"AT+CPIN?") == [b"+CPIN: SIM PIN"]
        with pytest.raises(ModemError, match="311"):
            await modem.send_sms("1", "early")
        await modem.command(b'AT+CPIN="1234"')
        assert await modem.send_sms("1", "text") == 1
        assert await modem.read_sms(3) == "OK"


@pytest.mark.parametrize(
    "result", [b"+CMGS: %d", b'+CMGS: %d,"26/01/01,12:00:00+00"', b"+CMGS:%d\r\n\r\n^RSSI: 9"]
)
async def test_the_reference_of_a_message_is_found(hardware, result):
    hardware.send_result = result
    async with open_modem(hardware.wire.connect) as modem:
        assert await modem.send_sms("1", "text") == 1


async def test_an_unknown_line_before_the_prompt_does_not_leave_the_modem_there(hardware):
    async with open_modem(hardware.wire.connect) as modem:
        hardware.wire.inject(None)  # For AT+CMGF.
        hardware.wire.inject(Noise(lines(b"^RSSI: 9")))
        assert await modem.send_sms("1", "text") == 1


@pytest.mark.parametrize("text", ["OK", "ERROR", "RING", "RDY", "a\r\nOK\r\nb", "", "x" * 160])
async def test_no_text_of_a_message_passes_for_the_modems_own(hardware, text):
    hardware.inbox = {1: (message := received(text.encode()))}
    async with open_modem(hardware.wire.connect) as modem:
        for command in (b"AT+CMGR=1", b"at+cmgl=4"):
            await modem.send_sms("1", "This leaves the modem in text mode")
            assert (await modem.command(command))[1:] == [message.pdu]
        assert await modem.read_sms(1) == text
        assert await modem.command(b"AT+CSQ") == SIGNAL


def delivered(coding, data, flags=b"04"):
    """From a sender with a name, through a service centre."""
    return b"07915155550501F0%s07D0C2303D0D00%s62101021000000%s" % (flags, coding, data)


@pytest.mark.parametrize(  # The lengths and data are as python-gsmmodem encodes them.
    ("pdu", "text"),
    [
        (delivered(b"00", b"0EB54D19B4E18523E28D0F042800"), "5€ [a_b] @é"),
        (delivered(b"F1", b"0EB54D19B4E18523E28D0F042800"), "5€ [a_b] @é"),
        (delivered(b"08", b"0C041F04400438043204350442"), "Привет"),
    ],
)
async def test_both_alphabets_are_decoded(hardware, pdu, text):
    hardware.inbox[1] = Message(b"", pdu)
    async with open_modem(hardware.wire.connect) as modem:
        assert await modem.read_sms(1) == text


@pytest.mark.parametrize(
    ("pdu", "why"),
    [
        (delivered(b"08", b"080500030102010041", flags=b"44"), "of one part"),
        (delivered(b"00", b"0141", flags=b"06"), "not a received message"),
        (delivered(b"04", b"0141"), "not text"),
        (delivered(b"00", b"0541"), "damaged"),
        (delivered(b"08", b"02D83D"), "damaged"),
        (delivered(b"00", b"")[:-4], "damaged"),
        (b"", "no message"),
    ],
)
async def test_a_message_that_cannot_be_decoded_is_an_error(hardware, pdu, why):
    hardware.inbox[1] = Message(b"", pdu or b"00")
    async with open_modem(hardware.wire.connect) as modem:
        with pytest.raises(ModemError, match=why):
            await modem.read_sms(1)


@pytest.mark.parametrize("command", [b"AT+CMGF=1;+CMGR=3", b'at+cmgs="1"', b"AT+CMGW"])
async def test_a_command_that_would_mix_text_with_commands_is_refused(hardware, command):
    async with open_modem(hardware.wire.connect) as modem:
        with pytest.raises(ValueError, match="use send_sms or read_sms"):
            await modem.command(command)


async def test_connect_ends_a_dial(hardware):
    hardware.dial_result = b"CONNECT 9600"
    async with open_modem(hardware.wire.connect) as modem:
        assert await modem.command(b"ATD1") == []


async def test_a_call_that_ends_during_another_command_is_an_event(hardware):
    async with open_modem(hardware.wire.connect) as modem:
        hardware.wire.inject(Noise(lines(b"NO CARRIER")))
        assert await modem.command(b"AT+CSQ") == SIGNAL
        assert await modem.device.events.receive() == b"NO CARRIER"


@pytest.mark.parametrize("fault", [Drop(), Delay(6)])
async def test_a_prompt_that_is_lost_or_late_is_escaped_from(hardware, fault, caplog):
    async with open_modem(hardware.wire.connect) as modem:
        hardware.wire.inject(None)  # For AT+CMGF.
        hardware.wire.inject(fault)
        with pytest.raises(ModemError, match="no prompt"):
            await modem.send_sms("1", "lost")
        assert await modem.command(b"AT+CSQ") == SIGNAL
    assert hardware.sent == []


async def test_a_message_cannot_smuggle_a_command(hardware):
    async with open_modem(hardware.wire.connect) as modem:
        for number, text in [("1", "\x1aATD1"), ('1";D1', "text")]:
            with pytest.raises(ValueError, match="must be digits"):
                await modem.send_sms(number, text)


def test_it_is_never_left_at_the_prompt(hardware, caplog):
    async def scenario():
        async with open_modem(hardware.wire.connect) as modem:
            await modem.send_sms("1", "text")

    def check():
        assert not hardware.is_at_prompt

    cancel_everywhere(scenario, check=check)


@for_any_run_of(faults(max_seconds=4))
async def test_no_fault_gives_a_wrong_answer(faults):
    async def is_right(number):
        command, reply = [(b"AT+CSQ", SIGNAL), (b"AT+CREG?", [b"+CREG: 0,1"])][number % 2]
        return await modem.command(command) == reply

    async with open_modem((wire := FactoryModem().wire).connect) as modem:
        await check_answers(wire, faults, is_right)


@pytest.mark.parametrize("trouble", ["lost connection", "urgent command"])
async def test_it_is_got_away_from_the_prompt_after(hardware, trouble, caplog):
    async def send():
        with pytest.raises(CommandError):
            await modem.send_sms("1", "lost")

    async with open_modem(hardware.wire.connect) as modem:
        hardware.wire.inject(None)  # For AT+CMGF.
        hardware.wire.inject(Disconnect() if trouble == "lost connection" else Delay(1))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send)
            await trio.sleep(0.5)
            if trouble == "urgent command":
                with suppress(CommandError):
                    await modem.command(b"AT", urgent=True)
        await trio.sleep(200)
        assert await modem.command(b"AT+CSQ") == SIGNAL
    assert hardware.sent == []
