"""Protobuf's wire format, for requests that would be too slow to build as messages."""


def field(number, payload):
    """Return a length-delimited field, whose number must be below 16."""
    header = bytearray([number << 3 | 2])
    size = len(payload)
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + payload
