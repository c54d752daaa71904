import pytest
import trio

from tests.helpers import fail, noop
from trio_commands import current_command, open_processor
from trio_commands.chains import CommandExecutor, ForEach
from trio_commands.tracing import Admission, EventKind, Progress, observe


async def test_a_processor_reports_everything_in_order():
    async def outer():
        current_command().report_progress(1, 2)
        assert current_command().deadline == 2
        await trio.sleep(1)
        with pytest.raises(OSError):
            await processor.run(fail, error, delay_before_next=0.5)

    events, error = [], OSError()
    async with open_processor(watchdog=2, recover=noop) as processor:
        remove = processor.add_observer(events.append)
        await processor.run(outer, priority=3)
        processor.enqueue_nowait(noop, key="k", name="old").report_progress(0, 0)
        await processor.run(noop, key="k", name="new", preempt=True)
        remove()
        await processor.run(noop)
    outer_id, old_id = events[0].id, events[8].id
    assert [(e.kind.name, e.name, e.parent_id, e.time, e.detail) for e in events] == [
        ("PENDING", "outer", None, 0, Admission()),
        ("RUNNING", "outer", None, 0, None),
        ("PROGRESS", "outer", None, 0, Progress(1, 2)),
        ("PENDING", "fail", outer_id, 1, Admission()),
        ("RUNNING", "fail", outer_id, 1, None),
        ("SETTLING", "fail", outer_id, 1, 0.5),
        ("ABORTED", "fail", outer_id, 1, error),
        ("FINISHED", "outer", None, 1, None),
        ("PENDING", "old", None, 1, Admission()),
        ("PENDING", "new", None, 1, Admission(preempt=True, replaces=old_id)),
        ("CANCELLED", "old", None, 1, events[10].detail),
        ("RECOVERY_STARTED", "recovery", None, 1.5, None),
        ("RECOVERY_ENDED", "recovery", None, 1.5, None),
        ("RUNNING", "new", None, 1.5, None),
        ("FINISHED", "new", None, 1.5, None),
    ]
    assert events[0].priority == 3
    with pytest.raises(AttributeError):
        events[0].name = "frozen"


async def test_observe_hears_the_chains_of_its_block_only():
    events, chain = [], CommandExecutor(ForEach("a", [1]).add(len), ForEach("b", [1]))
    with observe(events.append):
        await chain.run()
    await chain.run()
    started = [e for e in events if e.kind is EventKind.STEP_STARTED]
    assert [(e.name, e.parent_id) for e in started] == [
        ("for a", None),
        ("len", started[0].id),
        ("for b", None),
    ]
    assert len(events) == 6
