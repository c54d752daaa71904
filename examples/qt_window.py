"""A Qt window: a chain updates its label, and its button interrupts the chain.

Needs the `qt` extra.
"""

import math
import signal

import trio
from PySide6.QtCore import Qt, QTimer, Signal
from PySide6.QtWidgets import QApplication, QLabel, QPushButton, QVBoxLayout, QWidget

from trio_commands import ProcessorThread
from trio_commands.chains import TimedLoop, on_event_queue, pipeline_builder


class Window(QWidget):
    posted = Signal(object)  # Emitting it is Qt's thread-safe "call soon".

    def __init__(self, thread):
        super().__init__()
        self.label, self.button = QLabel("starting"), QPushButton("Stop")
        layout = QVBoxLayout(self)
        layout.addWidget(self.label)
        layout.addWidget(self.button)
        self.posted.connect(lambda fn: fn(), Qt.ConnectionType.QueuedConnection)
        self.run = thread.enter(self.measurement().open_continuous())
        self.button.clicked.connect(self.run.interrupt)

    def measurement(self):
        return (
            pipeline_builder("measure")
            .do_try()
                .loop(TimedLoop("cycle", math.inf))
                    .exec(lambda ctx: trio.sleep(0.1))
                    .exec(on_event_queue(self.posted.emit, self.show_cycle))
                .end()
            .do_finally()
                .exec(lambda ctx: self.posted.emit(lambda: self.label.setText("stopped")))
            .end()
            .build()
        )  # fmt: skip

    def show_cycle(self, ctx):
        self.label.setText(f"cycle {ctx['cycle']}")


def main(on_start=lambda window: None):
    application = QApplication([])
    # Python handles signals only while it runs, and an idle window would never let it.
    QTimer(application, interval=200, timeout=lambda: None).start()
    signal.signal(signal.SIGINT, lambda *_: application.quit())  # Qt swallows KeyboardInterrupt.
    with ProcessorThread() as thread:
        window = Window(thread)
        try:
            window.show()
            on_start(window)
            application.exec()
        finally:
            window.run.interrupt()  # Or the shutdown would wait for the endless loop.


if __name__ == "__main__":
    main()
