"""An OpenTelemetry collector on loopback, for HTTP and for gRPC, that keeps the spans it is sent."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from servers import wait_for


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.paths = []  # Of the HTTP requests.
        self.http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.url = f"http://127.0.0.1:{self.http.server_port}"
        threading.Thread(target=self.http.serve_forever, args=[0.05], daemon=True).start()
        self.grpc = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.http.shutdown()
        self.http.server_close()
        if self.grpc:
            self.grpc.stop(None)

    def open_grpc(self):
        """Returns its URL."""
        self.grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self.grpc)
        port = self.grpc.add_insecure_port("127.0.0.1:0")
        self.grpc.start()
        return f"grpc://127.0.0.1:{port}"

    def Export(self, request, context=None):
        self.spans += [span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def of_trace(self, trace_id, count=1):
        def found():
            return [span for span in self.spans if span.trace_id.hex() == trace_id]

        wait_for(lambda: len(found()) >= count, 30, pause=0.02)
        return found()

    def _handler(self):
        collector = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.paths.append(self.path)
                if self.path == "/v1/traces":
                    collector.Export(messages.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        return Handler


def attributes(span):
    def plain(value):
        kind = value.WhichOneof("value")
        return [plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)

    return {each.key: plain(each.value) for each in span.attributes}
