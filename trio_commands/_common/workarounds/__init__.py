"""Where Trio's documented API is not enough. Each of these looks deletable, and is not.

interruptions  Reads from a traceback where a signal has landed. Trio can turn an exit into an
               ordinary error, which would pass for a failure, so that the program went on.
blocks         Hears of a task's end as a parking lot would. Without that, a block that was left
               open by an async generator loses its `on_close`, and hides the user's error.
awaiting       Tells a checkpoint from a real wait by what it yields. A stream such as TLS has no
               other way to say whether a write may have been cut, or whether all has been read.
wakeup         Parks a task by hand. Trio's `Event` and `ParkingLot` cost a tenth more for each
               command, and an exit that lands inside them can lose the wake-up.
"""
