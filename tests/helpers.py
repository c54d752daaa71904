from pathlib import Path

import trio

ROOT = Path(__file__).parent.parent


async def noop():
    pass


async def fail(error, after=0):
    await trio.sleep(after)
    raise error


async def stubborn(seconds, result=None):
    """Ignores cancellation for a while, then returns or raises `result`."""
    with trio.CancelScope(shield=True):
        await trio.sleep(seconds)
    if isinstance(result, BaseException):
        raise result
    return result


def logged_errors(caplog):
    return [record.exc_info[1] for record in caplog.records if record.exc_info]
