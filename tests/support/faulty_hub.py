"""Faults for a mock of the model hub."""

FAULTS = ["silence", "hang up", 429, 503]


def with_faults(handler):
    """The server's `fault`, if it has one, gets each request and returns one of FAULTS, a status, or None."""
    parse_request = handler.parse_request

    def parse_or_fail(request):
        if not parse_request(request):
            return False
        fault = getattr(request.server, "fault", lambda _: None)(request)
        if fault == "silence":
            request.rfile.read()  # Until the client hangs up.
        elif isinstance(fault, int):
            request.send_response(fault)
            request.send_header("Retry-After", "30")
            request.send_header("Content-Length", "0")
            request.end_headers()
        return fault is None

    handler.parse_request = parse_or_fail
    return handler
