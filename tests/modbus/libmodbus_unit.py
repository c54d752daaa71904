"""An RTU unit of libmodbus, with address 1, on the port that is given. Register n holds n."""

import ctypes
import ctypes.util
import os
import sys
from ctypes import POINTER, c_char, c_int, c_uint16, c_void_p


class Mapping(ctypes.Structure):
    _fields_ = (("sizes", c_int * 8), ("bits", c_void_p * 2), ("words", POINTER(c_uint16) * 2))


def serve(path):
    library = ctypes.CDLL(ctypes.util.find_library("modbus"))
    library.modbus_new_rtu.restype = c_void_p
    library.modbus_mapping_new.restype = POINTER(Mapping)
    context = c_void_p(library.modbus_new_rtu(path.encode(), 115200, c_char(b"N"), 8, 1))
    mapping = library.modbus_mapping_new(2000, 2000, 1000, 1000)
    for table in mapping.contents.words:
        for address in range(1000):
            table[address] = address
    assert library.modbus_set_slave(context, 1) == library.modbus_connect(context) == 0
    os.write(1, b"ready\n")
    request = ctypes.create_string_buffer(260)
    while True:
        if (size := library.modbus_receive(context, request)) > 0:
            library.modbus_reply(context, request, size, mapping)


if __name__ == "__main__":
    serve(sys.argv[1])
