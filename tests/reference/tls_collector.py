"""An HTTPS collector on loopback that wants a client certificate. It prints its port, then each request's path."""

import ssl
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        print(self.path, flush=True)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()


MAKE = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out certificate.pem"
    " -subj /CN=collector -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
)
subprocess.run(MAKE.split(), check=True, capture_output=True)
context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile="certificate.pem")
context.verify_mode = ssl.CERT_REQUIRED
context.load_cert_chain("certificate.pem", "key.pem")
server = HTTPServer(("127.0.0.1", 0), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
