"""The HTTP transport: it parses requests, hands them to the core, and encodes the replies."""
