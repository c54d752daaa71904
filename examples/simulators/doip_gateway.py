"""The gateway of doip-server, with one ECU at 0x1001. Its argument is the port."""

import json
import sys
import tempfile
from pathlib import Path

from doip_server import DoIPServer

SERVICES = {
    "session": {"request": "0x1003", "responses": ["0x5003003207D0"]},
    "quiet session": {"request": "0x1083", "no_response": True},
    "tester present": {"request": "0x3E00", "responses": ["0x7E00"]},
    "serial number": {"request": "0x22F18C", "responses": ["0x62F18C3432"]},
    "seed": {"request": "0x2701", "responses": ["0x7F2722"]},
}
ECU = {
    "target_address": 0x1001,
    "tester_addresses": [0x0E00],
    "uds_services": {"service_files": ["services.yaml"]},
}


def configured(folder: Path, port: int) -> DoIPServer:
    gateway = {
        "network": {"host": "127.0.0.1", "port": port},
        "protocol": {"version": 0x02, "inverse_version": 0xFD},
        "ecus": ["ecu.yaml"],
    }
    files = {
        "gateway.yaml": {"gateway": gateway, "logging": {"level": "ERROR"}},
        "ecu.yaml": {"ecu": ECU},
        "services.yaml": {"common_services": SERVICES},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))  # JSON is YAML too.
    return DoIPServer("127.0.0.1", port, str(folder / "gateway.yaml"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        server = configured(Path(folder), int(sys.argv[1]))
    server.start()
