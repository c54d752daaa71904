"""A program with no event loop of its own, and a vendor's library that calls back from threads."""

import threading

from trio_commands import CallbackCommand, CommandTimeoutError, ProcessorThread


class VendorStage:
    """Stands in for an SDK: `move` returns at once, and `done` is called on another thread."""

    position = 0

    def move(self, to, done):
        def arrive():
            self.position = to
            done(to)

        self.motion = threading.Timer(abs(to - self.position) / 100, arrive)
        self.motion.start()

    def stop(self):
        self.motion.cancel()
        print("stopped the stage")


class Move(CallbackCommand[int]):
    def __init__(self, stage, to):
        self.stage, self.to, self.name = stage, to, f"move to {to}"

    def on_execute(self):
        self.stage.move(self.to, done=self.finish)

    def on_cancel(self):
        self.stage.stop()


def main():
    stage = VendorStage()
    with ProcessorThread(watchdog=1) as thread:  # Only `submit` needs a watchdog.
        moves = [thread.submit(Move(stage, to)) for to in (10, 5000, 20)]
        for move in moves:
            try:
                print("arrived at", move.result())
            except CommandTimeoutError as error:
                print(error)
        print("position:", thread.submit(getattr, stage, "position").result())


if __name__ == "__main__":
    main()
