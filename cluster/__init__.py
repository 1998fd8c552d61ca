"""The command line, the Serve app and the HTTP API."""
