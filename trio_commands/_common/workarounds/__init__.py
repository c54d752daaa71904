"""Where Trio's documented API is not enough. Each module here looks deletable, and is not.

interruptions  Reads from a traceback where an OS signal has landed. Trio can turn `SystemExit` into
               an ordinary error. That error would pass for a failure, and the program would go on.
blocks         Hears of a task's end as a parking lot would. Otherwise a block that an async
               generator left open would lose its `on_close`, and hide the user's error.
awaiting       Tells a checkpoint from a real wait by what the coroutine yields. With a stream such
               as TLS, nothing else says whether a write may have been cut, or all has been read.
contexts       Steps a coroutine by hand, so that a worker can run each job in its submitter's
               contextvars. Trio's own way is a new task for each job, at twice the cost.
wakeup         Parks a task by hand. With `trio.Event` or `ParkingLot`, each command costs a tenth
               more, and a `SystemExit` that lands inside either can lose the wake-up.
"""
